personal:
  dataset: [emnist-digits, fashion-mnist, cifar10, cifar100]
  model: cnn
  lr: 0.005
  rates: {cifar10: 0.01, cifar100: 0.01}
  origin: >-
    Settings are the published ones, else the baselines' own defaults, and are not tuned.
    The hypernetwork rate is unpublished: ours is a guess.
  fixed:
    per-fedavg: {meta_lr: 0.001}
    per-fedavg-hf: {meta_lr: 0.001}
    pfedhn: {lr: 0.005}
    fedrep: {head_epochs: 10, body_epochs: 1}
  few: {clients: 10, rounds: 600, epochs: 10, evaluations: 60}
  many: {clients: 100, participation: 0.1, rounds: 2500, epochs: 20, evaluations: 50}
  heatmap: {clients: 8, rounds: 600, epochs: 10, evaluations: 60}
