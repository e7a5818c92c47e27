format: 2
task: folder
preset: tuned
seed: 0
control: false
epochs: 3
batch_size: 4
stop_at: null
limit_batches: null
test: true
data_dir: data
data: {kind: null, validation: 0.15, test: 0.15, step_ms: null, max_steps: 6000, 
    standardize: null, augment: true, allow_copies: false, match_case: false}
model:
  family: ffsnn
  widths: [12, 12]
  outputs: 2
  dropout: 0.1
  pooling: mean
  surrogate: {shape: triangular, width: 2.0, height: 1.0}
  batch_norm: false
  leaky: {threshold: 0.5, beta: 0.9, reset: zero}
rhythm: {rule: auto, reset_on_wake: true, period: null, duty: null}
optim: {optimizer: adamw, lr: 0.03, time_constant_lr: 1.0, weight_decay: 0.01, 
    clip_norm: 1.0, label_smoothing: 0.05, schedule: one-cycle, factor: 1.0, 
    every: 1}
engine: auto
device: cpu
devices: 1
nodes: 1
precision: 32-true
workers: 0
