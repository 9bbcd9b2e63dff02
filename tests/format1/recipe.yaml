# The job whose first two steps are kept in run/, as checkpoint format 1 wrote them. Never regenerate it.
model: {path: model}
adapter: {r: 2}
data: {train: rows.jsonl, shuffle: false}
train: {steps: 2, global_batch: 3, lr: 1e-2, eps: 1e-6, schedule: constant, keep_checkpoints: 1}
memory: {preflight: false}
