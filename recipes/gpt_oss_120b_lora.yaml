# gpt-oss-120b in its released MXFP4, with LoRA on the experts too, on one 80 GB GPU.
# Terms: openai/gpt-oss-120b is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: a100-80, num_gpus: 1}
model:
  path: openai/gpt-oss-120b
  shape: {of: openai/gpt-oss-120b,
    model_type: gpt_oss, hidden_size: 2880, intermediate_size: 2880, num_hidden_layers: 36,
    num_attention_heads: 64, num_key_value_heads: 8, vocab_size: 201088, max_position_embeddings: 131072,
    head_dim: 64, sliding_window: 128, num_local_experts: 128, num_experts_per_tok: 4,
    quantization_config: {quant_method: mxfp4}}
adapter: {expert_r: 2}
