# Qwen3 8B learns to solve word problems with GRPO and QLoRA, on one 24 GB GPU.
# Terms: Qwen/Qwen3-8B is Apache-2.0.
# openai/gsm8k is MIT.
extends: qwen3_8b_qlora
hardware: {gpu: rtx4090, num_gpus: 1}
objective:
  kind: grpo
  rewards: [math]
  max_new_tokens: 2048
  eval_generations: 2
  mask_truncated_completions: true
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: 128
  max_length: 2560
train:
  global_batch: 8
  steps: 200
  eval_every: 50
