# Llama 3.1 8B with DPO and LoRA, on 8 GPUs of 10 GB. The model is gated.
# Terms: meta-llama/Llama-3.1-8B-Instruct is under the Llama 3.1 Community License.
# HuggingFaceH4/ultrafeedback_binarized is MIT.
extends: bases/preferences
hardware: {gpu: rtx3080, num_gpus: 8}
objective: {kind: dpo}
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  shape: {of: meta-llama/Llama-3.1-8B-Instruct,
    model_type: llama, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32,
    num_attention_heads: 32, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
