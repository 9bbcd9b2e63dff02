# Instruction tuning on Databricks' Dolly, with LoRA r=16 on all linear layers.
data:
  train: databricks/databricks-dolly-15k
  template: chat
  eval: 0.01
  max_length: 2048
train:
  global_batch: 64
  warmup_ratio: 0.03
