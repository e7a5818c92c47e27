paper:
  epochs: 250
  batch_size: 64
  data: {unlabelled: class-0}
  model:
    family: asrnn
    widths: [36]
    leaky: {beta: 0.9, threshold: 0.3}
    adaptive: {tau_mem: [20, 0], tau_adapt: [100, 0]}
    dendritic: {branches: 1, threshold: 0.5, soma_logit: [0, 0], branch_logit: [0, 0]}
  rhythm: {rule: pulse, period: [1, 2], layer_periods: {1: [1, 3]}}
  optim: {lr: 0.01, schedule: step, factor: 0.75, every: 100}
  families:
    ffsnn: {batch_size: 256, model: {surrogate: {width: 0.4}}}
    lsnn:
      batch_size: 256
      model: {surrogate: {width: 0.4, height: 0.5}, adaptive: {layer_tau_adapt: {0: [7, 0]}}}
      optim: {time_constant_lr: 3}
    asrnn:
      model: {surrogate: {shape: multi-gaussian}, adaptive: {gains: [0, 1.8]}}
      optim: {time_constant_lr: 3}
    dh-sfnn: &dendritic
      model: {surrogate: {shape: multi-gaussian}}
      # Rounded up, this is always on.
      rhythm: {rule: ramp, period: [10, 50], duty: [0.95, 1], phase: 0}
    dh-srnn: *dendritic
    # It is not among the paper's. The layers are those of Baronig et al. (2025), who made the neuron.
    se-adlif:
      data: {output: integrator}
      model:
        widths: [36, 36]
        recurrent: [0, 1]
        dropout: 0.15
        surrogate: {shape: exponential, width: 0.4, height: 0.5}
        leaky: {threshold: 1.0}
      optim: {clip_norm: 1.5}

tuned:
  extends: paper
  epochs: 600
  batch_size: 16
  data: {output: integrator}
  model:
    family: se-adlif
    widths: [34]
    dendritic: {branches: 4, soma_logit: [-2, 2], branch_logit: [0, 5]}
  # Half of the neurons are always on, and half on every other step.
  rhythm: {rule: sample, period: [1, 2], layer_periods: null, duty: 0.5, phase: 1.0}
  optim: {optimizer: adamw, lr: 0.035, schedule: one-cycle, clip_norm: 1.0}
  families:
    dh-srnn: {model: {surrogate: {shape: triangular, width: 2.0}}}
    se-adlif:
      epochs: 400
      batch_size: 32
      model: {widths: [48, 48], dropout: 0.1}
      rhythm: {hidden_gain: 2}
      optim: {lr: 0.04, weight_decay: 0.01, time_constant_lr: 3, clip_norm: 1.5}
      as_control: {rhythm: {hidden_gain: 1}}
