# Llama 7B with LoRA and ZeRO stage 2, where each of 8 GPUs holds all the frozen weights.
# Terms: huggyllama/llama-7b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama7b_lora_zero3
zero: {stage: 2}
