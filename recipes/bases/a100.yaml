# Instruction tuning on 8 A100s of 40 GB.
extends: instruct
hardware: {gpu: a100-40, num_gpus: 8}
