# Federated QLoRA of Code Llama 13B. 100 simulated clients take turns on one 24 GB GPU.
# Terms: codellama/CodeLlama-13b-Instruct-hf is under the Llama 2 Community License.
# sahil2801/CodeAlpaca-20k is listed as CC BY 4.0, but an OpenAI model wrote it: check before commercial use.
extends: bases/instruct
hardware: {gpu: rtx4090, num_gpus: 1}
model:
  path: codellama/CodeLlama-13b-Instruct-hf
  shape: {of: codellama/CodeLlama-13b-Instruct-hf,
    model_type: llama, hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 40,
    num_attention_heads: 40, num_key_value_heads: 40, vocab_size: 32016, max_position_embeddings: 16384}
  quantize: nf4
adapter: {r: 32, alpha: 32, dropout: 0.05}
data: {train: sahil2801/CodeAlpaca-20k, eval: 0.01, test: 0.01}
train: {global_batch: 1, lr: 1e-4, schedule: constant, warmup_ratio: 0, patience: 3}
federated: {clients: 100, per_round: 5, rounds: 10, local_steps: 30}
