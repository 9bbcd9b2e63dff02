# Llama 7B with QLoRA.
extends: llama7b_lora_zero3
model:
  quantize: nf4
hardware: {gpu: rtx3080}
