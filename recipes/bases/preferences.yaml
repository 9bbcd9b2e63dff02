# Pairs of a better and a worse answer from UltraFeedback, with LoRA r=16 on all linear layers.
data:
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: 0.01
  max_length: 2048
  bad_rows: skip  # a few answers are empty
train:
  global_batch: 64
  warmup_ratio: 0.1
