# Full fine-tuning of Llama 7B with ZeRO stage 2, on 8 GPUs of 80 GB.
# Terms: huggyllama/llama-7b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama7b_full_zero3
hardware: {gpu: a100-80}
zero: {stage: 2}
