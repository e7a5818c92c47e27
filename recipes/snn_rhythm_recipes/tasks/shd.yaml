paper:
  epochs: 100
  batch_size: 100
  model:
    family: dh-sfnn
    widths: [64, 64]
    recurrent: [0, 1]
    pooling: softmax-sum
    surrogate: {shape: multi-gaussian}
    dendritic: {branches: 8, threshold: 1.0, branch_logit: [0, 8]}
  rhythm: {rule: ramp, period: [10, 60], duty: [0.15, 0.99], phase: 0.3}
  optim: {lr: 0.01, time_constant_lr: 2, schedule: step, factor: 0.5, every: 35}

# Tuned on spikes that were made from SHD's audio by a simpler encoder, and not on SHD itself.
tuned:
  extends: paper
  epochs: 30
  batch_size: 64
  data: {steps: 100, pool: 5, shift: 60, stretch: 0.3, by_speaker: true}
  model:
    family: ffsnn
    widths: [128, 256, 256]
    pooling: mean
    dropout: 0.2
    surrogate: {shape: triangular, width: 2.0}
    leaky: {beta: 0.65}
  # One on-step in each period. Later layers are slower.
  rhythm:
    rule: sample
    spacing: log
    period: [2, 24]
    layer_periods: {0: [1, 6], 1: [1, 12]}
    duty: 0.1
    phase: 1.0
    hidden_gain: 4
    readout_gain: 10
  optim: {optimizer: adamw, lr: 0.002, weight_decay: 0.5, label_smoothing: 0.1, schedule: one-cycle, clip_norm: 1.0}
  as_control: {rhythm: {hidden_gain: 2}, optim: {lr: 0.004}}
