# A 10B GPT-2 trained from random weights on 16 nodes. A DeepSpeed JSON sets up ZeRO stage 2.
# Terms: openai-community/gpt2 is MIT.
# Salesforce/wikitext is CC BY-SA and GFDL.
hardware: {gpu: a100-80, num_gpus: 128}
model:
  path: openai-community/gpt2
  pretrained: false
  shape: {of: openai-community/gpt2,
    model_type: gpt2, vocab_size: 50257, n_positions: 1024}
  config: {n_embd: 4096, n_layer: 50, n_head: 32}
adapter: {method: none}
data:
  train: {path: Salesforce/wikitext, subset: wikitext-103-raw-v1, split: train}
  max_length: 512
  packing: true
train: {steps: 40}
zero: {config: deepspeed/gpt2_10b_zero2.json}
