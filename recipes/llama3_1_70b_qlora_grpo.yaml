# Llama 3.1 70B with GRPO and QLoRA on 8 GPUs of 10 GB. The model is gated.
# A vLLM server on other GPUs draws the completions. `safetune plan` prints its command.
# Terms: meta-llama/Llama-3.1-70B-Instruct is under the Llama 3.1 Community License.
# openai/gsm8k is MIT.
extends: llama3_1_70b_qlora
objective:
  kind: grpo
  rewards: [math]
  max_new_tokens: 1536
  eval_generations: 2
  sampler: http://localhost:8000
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: 128
train:
  global_batch: 16
  steps: 200
  eval_every: 50
