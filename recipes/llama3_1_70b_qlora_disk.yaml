# Llama 3.1 70B with QLoRA on one GPU of 10 GB, with its weights on disk. The model is gated.
# Terms: meta-llama/Llama-3.1-70B-Instruct is under the Llama 3.1 Community License.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx3080, num_gpus: 1}
model:
  path: meta-llama/Llama-3.1-70B-Instruct
  shape: {of: meta-llama/Llama-3.1-70B-Instruct,
    model_type: llama, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
    num_attention_heads: 64, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
  quantize: nf4
zero: {offload_params: disk}
train: {global_batch: 16}
