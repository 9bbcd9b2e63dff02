# Llama 3.1 70B with DPO, QLoRA and activation offload, on 8 GPUs of 10 GB. The model is gated.
# Terms: meta-llama/Llama-3.1-70B-Instruct is under the Llama 3.1 Community License.
# HuggingFaceH4/ultrafeedback_binarized is MIT.
extends: bases/preferences
hardware: {gpu: rtx3080, num_gpus: 8}
objective: {kind: dpo}
model:
  path: meta-llama/Llama-3.1-70B-Instruct
  shape: {of: meta-llama/Llama-3.1-70B-Instruct,
    model_type: llama, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
    num_attention_heads: 64, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
  quantize: nf4
memory: {offload_activations: true, host_budget: 6GiB}
