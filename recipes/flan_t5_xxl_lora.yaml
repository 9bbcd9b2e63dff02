# Flan-T5-XXL (11B) with LoRA, on 8 GPUs of 10 GB.
# Terms: google/flan-t5-xxl is Apache-2.0.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
hardware: {gpu: rtx3080, num_gpus: 8}
model:
  path: google/flan-t5-xxl
  shape: {of: google/flan-t5-xxl,
    model_type: t5, architectures: [T5ForConditionalGeneration], d_model: 4096, d_ff: 10240, d_kv: 64, num_heads: 64,
    num_layers: 24, num_decoder_layers: 24, vocab_size: 32128, feed_forward_proj: gated-gelu,
    tie_word_embeddings: false, decoder_start_token_id: 0}
data:
  train: databricks/databricks-dolly-15k
  eval: 0.01
  max_length: 512
  too_long: drop  # Many of Dolly's passages are longer than max_length.
  lossy_answers: allow  # T5 has no token for a line break, so it learns lists on one line.
train:
  global_batch: 64
  micro_batch_tokens: 2048
  warmup_ratio: 0.03
