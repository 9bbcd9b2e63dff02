# Llama 30B with QLoRA.
extends: llama30b_lora
model:
  quantize: nf4
hardware: {gpu: rtx3080}
