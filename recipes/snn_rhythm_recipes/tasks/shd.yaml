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
  data: {steps: 100, shift: 40, stretch: 0.2, by_speaker: true}
  model:
    family: ffsnn
    widths: [128, 256, 256]
    pooling: mean
    batch_norm: true
    dropout: 0.1
    surrogate: {shape: triangular, width: 2.0}
    leaky: {beta: 0.8}
  # One on-step in each period. The first layer is always on, and later ones are slower.
  rhythm: {rule: sample, period: [1, 8], layer_periods: {0: [1, 1], 1: [1, 2]}, duty: 0.1, phase: 1.0}
  optim: {optimizer: adamw, lr: 0.01, weight_decay: 0.1, label_smoothing: 0.1, schedule: one-cycle, clip_norm: 1.0}
