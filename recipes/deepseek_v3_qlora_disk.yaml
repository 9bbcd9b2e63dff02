# DeepSeek-V3 with QLoRA on one GPU of 24 GB, with its weights on disk.
# Terms: deepseek-ai/DeepSeek-V3-0324 is under the MIT licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: deepseek-ai/DeepSeek-V3-0324
  shape: {of: deepseek-ai/DeepSeek-V3-0324,
    model_type: deepseek_v3, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61,
    num_attention_heads: 128, num_key_value_heads: 128, vocab_size: 129280, max_position_embeddings: 163840,
    first_k_dense_replace: 3, moe_intermediate_size: 2048, n_routed_experts: 256, n_shared_experts: 1,
    num_experts_per_tok: 8, n_group: 8, topk_group: 4, q_lora_rank: 1536, kv_lora_rank: 512,
    qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
  quantize: nf4
zero: {offload_params: disk}
train: {global_batch: 32}
