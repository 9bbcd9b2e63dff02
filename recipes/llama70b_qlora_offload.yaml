# Llama 2 70B with QLoRA and activation offload, on 8 GPUs of 10 GB. The model is gated.
# Terms: meta-llama/Llama-2-70b-hf is under the Llama 2 Community License.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/rtx3080
model:
  path: meta-llama/Llama-2-70b-hf
  shape: {of: meta-llama/Llama-2-70b-hf,
    model_type: llama, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
    num_attention_heads: 64, num_key_value_heads: 8, vocab_size: 32000, max_position_embeddings: 4096}
  quantize: nf4
memory: {offload_activations: true}
