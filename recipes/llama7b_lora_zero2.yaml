# Llama 7B with LoRA at stage 2, where each GPU holds all the frozen weights.
extends: llama7b_lora_zero3
zero: {stage: 2}
