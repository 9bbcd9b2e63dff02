# Qwen2.5 7B, which has a large vocabulary of 152,064 tokens, with LoRA on 8 GPUs of 40 GB.
# Terms: Qwen/Qwen2.5-7B-Instruct is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/a100
model:
  path: Qwen/Qwen2.5-7B-Instruct
  shape: {of: Qwen/Qwen2.5-7B-Instruct,
    model_type: qwen2, hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28,
    num_attention_heads: 28, num_key_value_heads: 4, vocab_size: 152064, max_position_embeddings: 32768}
