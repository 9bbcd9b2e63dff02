# Llama 7B with LoRA and ZeRO stage 3, on 8 GPUs of 40 GB.
# Terms: huggyllama/llama-7b is for non-commercial use only, under Meta's LLaMA licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/a100
model:
  path: huggyllama/llama-7b
  shape: {of: huggyllama/llama-7b,
    model_type: llama, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32,
    num_attention_heads: 32, num_key_value_heads: 32, vocab_size: 32000, max_position_embeddings: 2048}
