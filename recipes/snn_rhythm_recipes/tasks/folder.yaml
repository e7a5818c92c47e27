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

# For thousands of spoken clips. There is no trial: each neuron has one on-step in a short period.
speech:
  epochs: 24
  batch_size: 32
  model: {leaky: {beta: 0.7}}
  rhythm:
    rule: sample
    spacing: log
    period: [1, 6]
    layer_periods: {0: [1, 5]}
    duty: 0.1
    hidden_gain: 3
    readout_gain: 6
  optim: {lr: 0.002, weight_decay: 0.5}
  as_control: {rhythm: {hidden_gain: 2, readout_gain: 4}}
