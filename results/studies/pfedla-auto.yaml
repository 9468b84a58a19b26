# pFedLA-Auto against its baselines, on seeds that played no part in its design or their tuning.
extends: quick
seeds: [10, 11, 12]
personal:
  methods: [pfedla-auto, pfedla, local, fedavg-ft]
  origin: >-
    Local and FedAvg-FT were tuned on this dataset's validation data. pFedLA keeps the quick
    profile's settings, and pFedLA-Auto has one setting for all datasets.
  partitions: [split1]
  M: []
  k: []
  many: null
  few:
    rounds: 40
    samples: 800
    train: 160
    evaluations: 1
    tuned:
      pfedla-auto: {lr: 0.1}
      pfedla: {lr: 0.05, hyper_lr: 7.5}
      local: {lr: 0.03}
      fedavg-ft: {lr: 0.2, finetune: 0.3}
