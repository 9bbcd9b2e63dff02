# SmolLM2 learns from a reward alone to answer with one word, in a few minutes on a CPU.
# Terms: HuggingFaceTB/SmolLM2-135M-Instruct is Apache-2.0.
# cities.jsonl comes with safetune, under MIT.
hardware: {num_gpus: 2}
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  kind: grpo
  rewards: [exact_match]
  max_new_tokens: 4
  eval_generations: 4
data:
  train: data/cities.jsonl  # model-written sample rows
  eval: 32
  group_by: answer  # so the held-out cities are never trained on
  max_length: 256
train:
  steps: 10
  global_batch: 4
  lr: 5e-4
  schedule: constant
memory: {checkpointing: false}  # so small a model needs none
