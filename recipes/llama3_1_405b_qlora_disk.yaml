# Llama 3.1 405B with QLoRA on one GPU of 24 GB, with its weights on disk. The model is gated.
# Terms: meta-llama/Llama-3.1-405B-Instruct is under the Llama 3.1 Community License.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: meta-llama/Llama-3.1-405B-Instruct
  shape: {of: meta-llama/Llama-3.1-405B-Instruct,
    model_type: llama, hidden_size: 16384, intermediate_size: 53248, num_hidden_layers: 126,
    num_attention_heads: 128, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
  quantize: nf4
adapter: {r: 8, alpha: 16}
zero: {offload_params: disk}
train: {global_batch: 16}
