extends: instruct
hardware: {gpu: a100-40, num_gpus: 8}
