paper:
  epochs: 200
  batch_size: 64
  model:
    family: gsn
    widths: [320, 224]
    batch_norm: true
    surrogate: {shape: triangular, width: 2.0}
  rhythm: {rule: ramp, period: [10, 50], duty: [0.05, 0.1], phase: 0.5}
  optim: {optimizer: adamw, lr: 0.001, weight_decay: 0.01}

tuned:
  extends: paper
  epochs: 45
  batch_size: 16
  data: {seconds: 2.0, mixtures: 512, si_snr_weight: 0.05}
  model: {widths: [96, 64], batch_norm: false}
  rhythm: {rule: sample, period: [2, 6], duty: [0.5, 0.9], phase: 1.0}
  optim: {lr: 0.015, schedule: one-cycle, clip_norm: 1.0}
