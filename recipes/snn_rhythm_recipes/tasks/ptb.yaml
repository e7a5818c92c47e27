paper:
  epochs: 100
  batch_size: 25
  model:
    family: plif
    widths: [650, 650]
    leaky: {beta: 0.6, threshold: 0.6}
    adaptive: {threshold: 0.1, tau_mem: [2, 0], tau_adapt: [200, 50]}
    dendritic: {branches: 2, threshold: 0.1, soma_logit: [-1, 1], branch_logit: [-1, 1]}
  # Rounded up, this is always on.
  rhythm: {rule: ramp, period: [10, 50], duty: [0.95, 0.99], phase: 0, reset_on_wake: true}
  optim: {optimizer: sgd, lr: 0.8, clip_norm: 10, schedule: plateau, factor: 0.25, every: 1}

tuned:
  extends: paper
  epochs: 16
  batch_size: 64
  data: {steps: 70, embedding: 400, tied: true, dropout: 0.3}
  model: {widths: [1000, 1000], batch_norm: true, surrogate: {shape: triangular, width: 2.0}}
  # The first layer is always on, and the second has one on-step in each period.
  rhythm: {rule: sample, period: [1, 4], layer_periods: {0: [1, 1]}, duty: 0.1, phase: 1.0}
  optim: {optimizer: adamw, lr: 0.012, weight_decay: 0.3, clip_norm: 1, schedule: one-cycle}
