paper:
  epochs: 200
  batch_size: 256
  model:
    family: adlif
    widths: [512, 512]
    batch_norm: true
    dropout: 0.1
    pooling: softmax-sum
    leaky: {beta: 0.82, threshold: 1.0, reset: subtract}
  rhythm: {rule: ramp, period: [1, 30], duty: [0.7, 1], phase: 0}
  optim: {lr: 0.005, schedule: plateau, factor: 0.7, every: 10}
  families:
    lif:
      rhythm: {period: [10, 50], duty: [0.75, 0.95], phase: 0.3}
    plif:
      rhythm: {period: [10, 50], duty: [0.75, 0.95], phase: 0.5}

tuned:
  extends: paper
  epochs: 60
  batch_size: 32
  model: {pooling: mean}
  rhythm: {rule: sample, period: [2, 10], duty: [0.4, 0.8], phase: 1.0}
  optim: {schedule: one-cycle, clip_norm: 1.0}
