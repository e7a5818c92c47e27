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

# Nothing was tuned without the real data.
tuned:
  extends: paper
