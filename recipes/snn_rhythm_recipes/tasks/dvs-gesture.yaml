paper:
  epochs: 30
  batch_size: 64
  data: {frames: count, pool: max}
  model:
    family: srnn
    widths: [1024, 512]
    recurrent: [1]
    dropout: 0.1
    pooling: last
    adaptive: {threshold: 0.1, tau_mem: [20, 5], tau_adapt: [200, 50], gains: [0, 1.8]}
    dendritic: {branches: 2, threshold: 0.3}
  rhythm: {rule: ramp, period: [1, 50], duty: [0.1, 0.5], phase: 0.5, rounding: round}
  optim: {lr: 0.003, schedule: cosine}
  families:
    asrnn:
      model: {surrogate: {shape: multi-gaussian}}
      optim: {lr: 0.03}

tuned:
  extends: null
  epochs: 60
  batch_size: 16
  data: {steps: 100, logarithmic: true, augment: true, convolutional: true}
  model:
    family: ffsnn
    widths: [128]
    dropout: 0.1
    surrogate: {shape: triangular, width: 1.0}
    leaky: {threshold: 0.5}
    adaptive: {threshold: 0.1, tau_mem: [10, 2]}
    dendritic: {branches: 2, threshold: 0.3}
  # The convolutions have a wave per channel. At a lower duty, there would be steps at which all of the first are off.
  rhythm: {rule: sample, period: [4, 12], duty: [0.3, 0.75], reset_on_wake: true}
  optim: {optimizer: adamw, lr: 0.01, weight_decay: 0.01, label_smoothing: 0.05, schedule: one-cycle, clip_norm: 1.0}
