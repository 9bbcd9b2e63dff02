# Llama 13B with QLoRA, on 8 GPUs of 10 GB.
# Terms: huggyllama/llama-13b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama13b_lora
model:
  quantize: nf4
hardware: {gpu: rtx3080}
