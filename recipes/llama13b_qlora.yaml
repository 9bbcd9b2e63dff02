# Llama 13B with QLoRA.
extends: llama13b_lora
model:
  quantize: nf4
hardware: {gpu: rtx3080}
