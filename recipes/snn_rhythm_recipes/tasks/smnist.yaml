paper:
  epochs: 150
  batch_size: 256
  model:
    family: ffsnn
    widths: [64, 256, 256]
    recurrent: [0, 1]
    surrogate: {width: 0.4}
    leaky: {beta: 0.5, threshold: 0.3}
    adaptive: {tau_mem: [5, 1], tau_adapt: [700, 25]}
  rhythm: {rule: ramp, period: [1, 50], duty: [0.1, 0.5], phase: 0.5}
  optim: {lr: 0.005, schedule: step, factor: 0.8, every: 10}
  families:
    srnn: {optim: {lr: 0.0005}}
    asrnn: {optim: {lr: 0.0005}}
    lsnn:
      model: {surrogate: {height: 0.5}, adaptive: {tau_mem: [5, 0], tau_adapt: [700, 0]}}
    # The authors give no settings for these. The layers and the rate are those of Zheng et al. (2024), who made the neuron.
    # At a higher threshold or with slower branches, so few spikes reach the second layer that nothing is learned.
    dh-sfnn: &dendritic
      model:
        widths: [64, 256]
        surrogate: {shape: multi-gaussian, width: 0.2}
        dendritic: {branches: 2, threshold: 0.05, branch_logit: [-4, 2]}
      optim: {lr: 0.01}
    dh-srnn: *dendritic

tuned:
  extends: paper
  epochs: 50
  data: {shifted: 0.4}
  model: {surrogate: {shape: triangular, width: 1.4}, leaky: {beta: 0.9}}
  rhythm: {rule: sample, period: [10, 50], duty: 0.1, phase: 1.0}
  optim: {optimizer: adamw, lr: 0.03, weight_decay: 0.03, label_smoothing: 0.05, schedule: one-cycle}
  families:
    dh-sfnn: &narrow {model: {surrogate: {width: 0.3}}, optim: {lr: 0.02}}
    dh-srnn: *narrow
