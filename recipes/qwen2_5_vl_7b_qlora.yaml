# Qwen2.5-VL 7B with QLoRA on chats with images, on one 24 GB GPU. The vision tower stays frozen.
# Terms: Qwen/Qwen2.5-VL-7B-Instruct is Apache-2.0.
# trl-lib/llava-instruct-mix is from LLaVA: its answers are model-written, and its images have their own terms.
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  shape: {of: Qwen/Qwen2.5-VL-7B-Instruct,
    model_type: qwen2_5_vl, architectures: [Qwen2_5_VLForConditionalGeneration], text_config: {hidden_size: 3584,
    intermediate_size: 18944, num_hidden_layers: 28, num_attention_heads: 28, num_key_value_heads: 4,
    vocab_size: 152064, max_position_embeddings: 128000, rope_parameters: {rope_type: default, rope_theta: 1000000.0,
    mrope_section: [16, 24, 24]}}, vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420,
    num_heads: 16, out_hidden_size: 3584}}
  quantize: nf4
data:
  train: trl-lib/llava-instruct-mix
  eval: 0.001
  max_length: 4096
  max_pixels: 1003520  # An image then takes at most 1,280 tokens.
train:
  global_batch: 32
  warmup_ratio: 0.03
