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
  extends: paper
  batch_size: 16
  data: {frames: duration, pool: sum}
  model: {pooling: mean}
  rhythm: {rule: sample, period: [10, 50], duty: [0.1, 0.3], phase: 1.0}
  optim: {lr: 0.001, clip_norm: 1.0}
