# Qwen3 8B with QLoRA, on one 10 GB GPU.
# Terms: Qwen/Qwen3-8B is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx3080, num_gpus: 1}
model:
  path: Qwen/Qwen3-8B
  shape: {of: Qwen/Qwen3-8B,
    model_type: qwen3, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 36,
    num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 151936, max_position_embeddings: 40960,
    head_dim: 128}
  quantize: nf4
