format: 1
task: ecg
preset: tuned
seed: 0
control: false
epochs: 2
batch_size: 4
stop_at: null
limit_batches: 2
test: true
data_dir: data
data: {unlabelled: class-0, output: integrator}
model:
  family: dh-srnn
  widths: [6]
  recurrent: [0]
  outputs: null
  dropout: 0.0
  pooling: mean
  surrogate: {shape: multi-gaussian, width: 1.0, height: 1.0}
  leaky: {beta: 0.9, threshold: 0.3, reset: zero}
  adaptive:
    threshold: 0.01
    tau_mem: [20.0, 0.0]
    tau_adapt: [100.0, 0.0]
    layer_tau_adapt: {}
    gains: [1.8]
  dendritic:
    branches: 4
    threshold: 0.5
    soma_logit: [0.0, 4.0]
    branch_logit: [0.0, 6.0]
  batch_norm: false
rhythm:
  rule: sample
  period: [1, 4]
  layer_periods: null
  duty: [0.5, 1.0]
  phase: 1.0
  rounding: ceil
  reset_on_wake: false
optim: {optimizer: adamw, lr: 0.05, time_constant_lr: 1.0, weight_decay: 0.0, clip_norm: 1.0,
  label_smoothing: 0.0, schedule: one-cycle, factor: 0.75, every: 100}
engine: auto
device: auto
devices: 1
nodes: 1
precision: 32-true
workers: 0
