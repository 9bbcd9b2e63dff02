# Llama 7B with LoRA, on 8 GPUs of 10 GB.
# Terms: huggyllama/llama-7b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama7b_lora_zero3
hardware: {gpu: rtx3080}
