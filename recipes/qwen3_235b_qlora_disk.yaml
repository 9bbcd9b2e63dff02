# Qwen3 235B-A22B with QLoRA on one GPU of 24 GB, with its weights on disk.
# Terms: Qwen/Qwen3-235B-A22B is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: Qwen/Qwen3-235B-A22B
  shape: {of: Qwen/Qwen3-235B-A22B,
    model_type: qwen3_moe, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 94,
    num_attention_heads: 64, num_key_value_heads: 4, vocab_size: 151936, max_position_embeddings: 40960,
    head_dim: 128, moe_intermediate_size: 1536, num_experts: 128, num_experts_per_tok: 8, norm_topk_prob: true}
  quantize: nf4
zero: {offload_params: disk}
