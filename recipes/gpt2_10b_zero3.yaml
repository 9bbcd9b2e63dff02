# A 10B GPT-2 trained from random weights on 16 nodes. A DeepSpeed JSON sets up ZeRO stage 3.
# Terms: openai-community/gpt2 is MIT.
# Salesforce/wikitext is CC BY-SA and GFDL.
extends: gpt2_10b_zero2
hardware: {gpu: a100-40}
zero: {config: deepspeed/gpt2_10b_zero3.json}
