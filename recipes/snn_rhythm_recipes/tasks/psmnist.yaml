paper:
  epochs: 150
  batch_size: 256
  model:
    family: ffsnn
    widths: [64, 256, 256]
    recurrent: [0, 1]
    surrogate: {width: 0.4}
    leaky: {beta: 0.9, threshold: 0.3}
    adaptive: {tau_mem: [5, 1], tau_adapt: [700, 25]}
  rhythm:
    rule: ramp
    period: [10, 100]
    layer_periods: {1: [20, 100], 2: [30, 100]}
    duty: [0.01, 0.1]
    phase: 0.5
    rounding: round
  optim: {lr: 0.005, schedule: step, factor: 0.8, every: 10}
  families:
    srnn:
      rhythm: {layer_periods: {2: [20, 100]}, rounding: ceil}
      optim: {lr: 0.001}
    lsnn:
      model: {surrogate: {height: 0.5}, adaptive: {tau_mem: [5, 0], tau_adapt: [700, 0]}}
      rhythm: {rounding: ceil}
    asrnn:
      optim: {lr: 0.01}
    # The authors give no settings for these. The layers and the rate are those of Zheng et al. (2024), who made the neuron.
    # At a higher threshold or with slower branches, so few spikes reach the second layer that nothing is learned.
    dh-sfnn: &dendritic
      model:
        widths: [64, 256]
        surrogate: {shape: multi-gaussian, width: 0.2}
        dendritic: {branches: 1, threshold: 0.05, branch_logit: [-4, 2]}
      optim: {lr: 0.01}
    dh-srnn: *dendritic

tuned:
  extends: paper
  epochs: 110
  data: {shifted: 0.4}
  model: {surrogate: {shape: triangular, width: 1.4}}
  rhythm: {rule: sample, period: [10, 50], layer_periods: null, duty: 0.1, phase: 1.0}
  optim: {optimizer: adamw, lr: 0.03, weight_decay: 0.03, label_smoothing: 0.05, schedule: one-cycle}
  families:
    asrnn:
      epochs: 60
      model: {surrogate: {width: 0.8}}
      optim: {lr: 0.02, clip_norm: 1.0}
    dh-sfnn: &narrow {model: {surrogate: {width: 0.3}}, optim: {lr: 0.02}}
    dh-srnn: *narrow

# With no augmentation, and at most 160k parameters.
best:
  extends: tuned
  epochs: 50
  data: {shifted: 0}
  model:
    widths: [256, 256, 192, 192]
    surrogate: {width: 2.4, height: 0.7}
    # The first layer forgets quickly, so that it does not blur pixels which are neighbours only by chance.
    leaky: {beta: 0.9, layer_beta: {0: 0.3}, reset: subtract}
  rhythm: {spacing: log, period: [20, 100], duty: 0.1, hidden_gain: 2, readout_gain: 16}
  optim: {lr: 0.01, weight_decay: 0.2, clip_norm: 1.0}
  as_control: {rhythm: {hidden_gain: 1, readout_gain: 1}, optim: {lr: 0.005}}
  families: {dh-sfnn: *narrow, dh-srnn: *narrow}
