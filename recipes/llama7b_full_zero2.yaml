# Llama 7B, fully fine-tuned at stage 2.
extends: llama7b_full_zero3
hardware: {gpu: a100-80}
zero: {stage: 2}
