# Qwen3 30B-A3B with QLoRA, on the experts too, on one 24 GB GPU.
# Terms: Qwen/Qwen3-30B-A3B is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: Qwen/Qwen3-30B-A3B
  shape: {of: Qwen/Qwen3-30B-A3B,
    model_type: qwen3_moe, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 48,
    num_attention_heads: 32, num_key_value_heads: 4, vocab_size: 151936, max_position_embeddings: 40960,
    head_dim: 128, moe_intermediate_size: 768, num_experts: 128, num_experts_per_tok: 8, norm_topk_prob: true}
  quantize: nf4
adapter: {expert_r: 4}
