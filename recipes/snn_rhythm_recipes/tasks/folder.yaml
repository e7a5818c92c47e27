tuned:
  epochs: 30
  batch_size: 16
  model:
    family: ffsnn
    widths: [128, 128]
    dropout: 0.1
    surrogate: {shape: triangular, width: 2.0}
    # Well within the surrogate's reach, so that a layer which starts silent on sparse input still learns.
    leaky: {threshold: 0.5}
    adaptive: {threshold: 0.1, tau_mem: [10, 2]}
    dendritic: {branches: 2, threshold: 0.3}
  rhythm: {rule: auto}
  optim: {optimizer: adamw, lr: 0.005, weight_decay: 0.01, label_smoothing: 0.05, schedule: one-cycle, clip_norm: 1.0}

# No trial and no gain: the first layer hears every step, and the second has short periods.
speech:
  rhythm: {rule: sample, period: [4, 12], layer_periods: {0: [1, 1]}, duty: [0.3, 0.75], reset_on_wake: true}
