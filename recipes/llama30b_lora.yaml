# Llama 30B with LoRA, on 8 GPUs of 40 GB.
# Terms: huggyllama/llama-30b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/a100
model:
  path: huggyllama/llama-30b
  shape: {of: huggyllama/llama-30b,
    model_type: llama, hidden_size: 6656, intermediate_size: 17920, num_hidden_layers: 60,
    num_attention_heads: 52, num_key_value_heads: 52, vocab_size: 32000, max_position_embeddings: 2048}
