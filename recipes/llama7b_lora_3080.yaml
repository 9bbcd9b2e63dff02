# Llama 7B with LoRA, on 10 GB cards.
extends: llama7b_lora_zero3
hardware: {gpu: rtx3080}
