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
  epochs: 80
  batch_size: 32
  data: {compression: log, shift_ms: 100, stretch: 0.2, band_shift: 2}
  model:
    family: ffsnn
    widths: [128, 128, 128]
    batch_norm: true
    dropout: 0.1
    surrogate: {shape: triangular, width: 2.0}
    leaky: {beta: 0.7}
  # One on-step in each period. Later layers are slower.
  rhythm:
    rule: sample
    spacing: log
    period: [2, 12]
    layer_periods: {0: [1, 5], 1: [1, 8]}
    duty: 0.1
    phase: 1.0
    readout_gain: 14
  optim: {optimizer: adamw, lr: 0.015, weight_decay: 0.1, label_smoothing: 0.1, schedule: one-cycle, clip_norm: 1.0}
  as_control: {rhythm: {readout_gain: 4}}
