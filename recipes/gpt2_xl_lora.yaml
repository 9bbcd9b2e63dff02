# GPT-2 XL with LoRA, on 8 GPUs of 10 GB.
# Terms: openai-community/gpt2-xl is under OpenAI's modified MIT licence.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: gpt2_lora
model:
  path: openai-community/gpt2-xl
  shape: {of: openai-community/gpt2-xl,
    model_type: gpt2, n_embd: 1600, n_layer: 48, n_head: 25, vocab_size: 50257, n_positions: 1024}
