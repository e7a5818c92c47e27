paper:
  epochs: 10
  batch_size: 64
  stop_at: 0.05
  model:
    family: alif
    widths: [20, 20, 20]
    recurrent: [0, 1, 2]
    adaptive: {tau_mem: [20, 0], tau_adapt: [600, 0]}
  rhythm: {rule: ramp, period: [1, 5], duty: [0.1, 0.8], phase: 0.5, rounding: round}
  optim: {lr: 0.05, schedule: step, factor: 0.8, every: 4}

tuned:
  extends: paper
  epochs: 40
  stop_at: null
  rhythm: {rule: sample, period: [10, 50], duty: [0.1, 0.3], phase: 1.0}
  optim: {lr: 0.03, schedule: one-cycle, clip_norm: 1.0}
  families:
    ffsnn: {as_control: {optim: {lr: 0.01}}}
