# The 10B GPT-2 at stage 3.
extends: gpt2_10b_zero2
hardware: {gpu: a100-40}
zero: {config: deepspeed/gpt2_10b_zero3.json}
