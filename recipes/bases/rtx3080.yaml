# Instruction tuning on 8 RTX 3080s of 10 GB.
extends: instruct
hardware: {gpu: rtx3080, num_gpus: 8}
