# Llama 3.1 70B distilled exactly into 8B, one model at a time, on 8 GPUs of 10 GB. Both are gated.
# Terms: meta-llama/Llama-3.1-8B-Instruct and meta-llama/Llama-3.1-70B-Instruct are under the
# Llama 3.1 Community License. databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx3080, num_gpus: 8}
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  shape: {of: meta-llama/Llama-3.1-8B-Instruct,
    model_type: llama, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32,
    num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
objective:
  kind: distill
  teacher: meta-llama/Llama-3.1-70B-Instruct
  teacher_quantize: nf4
  teacher_shape: {of: meta-llama/Llama-3.1-70B-Instruct,
    model_type: llama, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
    num_attention_heads: 64, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
