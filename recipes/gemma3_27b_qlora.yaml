# Gemma 3 27B with QLoRA, on one 24 GB GPU. The model is gated.
# Terms: google/gemma-3-27b-it is under the Gemma Terms of Use.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: bases/instruct
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: google/gemma-3-27b-it
  shape: {of: google/gemma-3-27b-it,
    model_type: gemma3, architectures: [Gemma3ForConditionalGeneration], text_config: {model_type: gemma3_text,
    hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 62, num_attention_heads: 32,
    num_key_value_heads: 16, vocab_size: 262208, max_position_embeddings: 131072, head_dim: 128,
    sliding_window: 1024}, vision_config: {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27,
    num_attention_heads: 16, image_size: 896, patch_size: 14, vision_use_head: false}}
  quantize: nf4
