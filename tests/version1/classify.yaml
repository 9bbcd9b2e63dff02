output: classify
model: {path: model}
adapter: {r: 2}
objective: {kind: classify}
data: {train: classify.jsonl, eval: 0.25, max_length: 40, too_long: truncate}
train: {steps: 4, global_batch: 3, lr: 1e-2, eps: 1e-6, seed: 3, save_every: 2, eval_every: 4, keep_checkpoints: 2}
memory: {preflight: false}
