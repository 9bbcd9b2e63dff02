# Preference pairs (a chosen and a rejected answer) from UltraFeedback, with LoRA r=16 on all linear layers.
data:
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: 0.01
  max_length: 2048
  bad_rows: skip  # A few answers in this data set are empty.
train:
  global_batch: 64
  warmup_ratio: 0.1
