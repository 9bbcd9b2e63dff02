# Llama 13B with LoRA, on 8 GPUs of 40 GB.
# Terms: huggyllama/llama-13b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/a100
model:
  path: huggyllama/llama-13b
  shape: {of: huggyllama/llama-13b,
    model_type: llama, hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 40,
    num_attention_heads: 40, num_key_value_heads: 40, vocab_size: 32000, max_position_embeddings: 2048}
