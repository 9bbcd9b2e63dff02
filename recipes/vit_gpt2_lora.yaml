# Image captioning with LoRA on a ViT encoder and a GPT-2 decoder, on one 10 GB GPU.
# Terms: nlpconnect/vit-gpt2-image-captioning is Apache-2.0.
# lambda/naruto-blip-captions states no licence, and its images are from a copyrighted series.
hardware: {gpu: rtx3080, num_gpus: 1}
model:
  path: nlpconnect/vit-gpt2-image-captioning
  shape:
    of: nlpconnect/vit-gpt2-image-captioning
    model_type: vision-encoder-decoder
    encoder: {model_type: vit, image_size: 224}
    decoder: {model_type: gpt2, is_decoder: true, add_cross_attention: true}
adapter:
  r: 8
  alpha: 16
  dropout: 0.5
  targets: [q_proj, k_proj, v_proj, o_proj, fc1, fc2, wte, wpe, c_attn, q_attn, c_proj, c_fc]
data:
  train: lambda/naruto-blip-captions
  columns: {image: image, completion: text}
  eval: 0.05
  max_length: 300
train: {global_batch: 64, micro_batch: 64, epochs: 3}
