paper:
  epochs: 150
  batch_size: 200
  model:
    family: dh-sfnn
    widths: [200, 200, 200]
    recurrent: [0, 1]
    surrogate: {shape: multi-gaussian}
    leaky: {threshold: 1.0}
    adaptive: {threshold: 0.1, tau_mem: [10, 2]}
    dendritic: {branches: 8, threshold: 1.0, soma_logit: [0, 0], branch_logit: [0, 0]}
  # Rounded up, this is always on.
  rhythm: {rule: ramp, period: [10, 50], duty: [0.95, 1], phase: 0.5}
  optim: {lr: 0.01, time_constant_lr: 2, schedule: step, factor: 0.5, every: 25}

tuned:
  extends: paper
  epochs: 30
  batch_size: 64
  data: {compression: log, shift_ms: 100}
  model: {family: ffsnn, dropout: 0.1}
  rhythm: {rule: sample, period: [2, 10], duty: [0.3, 0.7], phase: 1.0}
  optim: {optimizer: adamw, lr: 0.005, schedule: one-cycle, clip_norm: 1.0}
