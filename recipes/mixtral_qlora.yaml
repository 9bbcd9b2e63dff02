# Mixtral 8x7B with QLoRA, on the experts too, on one 40 GB GPU.
# Terms: mistralai/Mixtral-8x7B-Instruct-v0.1 is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: a100-40, num_gpus: 1}
model:
  path: mistralai/Mixtral-8x7B-Instruct-v0.1
  shape: {of: mistralai/Mixtral-8x7B-Instruct-v0.1,
    model_type: mixtral, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32,
    num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 32000, max_position_embeddings: 32768,
    num_local_experts: 8, num_experts_per_tok: 2}
  quantize: nf4
adapter: {expert_r: 8}
