# Llama 7B, fully fine-tuned.
extends: llama7b_lora_zero3
adapter: {method: none}
train: {lr: 2e-5}
