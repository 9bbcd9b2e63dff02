extends: instruct
hardware: {gpu: rtx3080, num_gpus: 8}
