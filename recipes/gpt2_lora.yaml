# GPT-2 with LoRA, on 8 GPUs of 10 GB.
# Terms: openai-community/gpt2 is MIT.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/rtx3080
model:
  path: openai-community/gpt2
  shape: {of: openai-community/gpt2,
    model_type: gpt2, n_embd: 768, n_layer: 12, n_head: 12, vocab_size: 50257, n_positions: 1024}
data: {max_length: 1024}
train: {micro_batch: 8}
