# The part of the published experiments that 2 cores can finish: most of pFedLA's, one row of
# DeDES's, and our own Coverage on other data. A run with less training than in `paper` is marked
# short below.
# docs/profiles.md explains every key.
extends: paper
notebooks: [09_pfedla, 10_heatmaps, 15_claims, 17_protocols, 18_published_row, 19_other_data]

coverage:
  other_data:
    # Short: a fifth of the epochs. Batches a quarter as large keep most of the steps.
    - dataset: cifar10
      model: [cnn-wide]
      shared_start: true
      alphas: [0.05, 0.1, 0.3]
      seed_count: 5
      training: {epochs: 20, batch_size: 32, lr: 0.01, weight_decay: 0, least: 10,
                 loss: "fedlib.oneshot.augmentation:augmented_loss"}
    # Short: 30 epochs of 200.
    - dataset: mnist
      alphas: [0.05, 0.1, 0.3]
      seed_count: 5
      training: {epochs: 30, batch_size: 64, lr: 0.01, least: 10}

personal:
  origin: >-
    Settings are the published ones, else the baselines' own defaults, except that 100 clients on
    CIFAR-10 train at rate 0.05. Unpublished rates and FedRep's body epochs had four trials each, on
    validation data with 10 clients (see docs/tuning.md). We inferred a client's size.
  # FedBN is added below for CIFAR. The CNN has no BatchNorm for grey images, where it is FedAvg.
  methods: [pfedla, heurpfedla, local, fedavg, fedavg-ft, per-fedavg, pfedme, pfedhn, fedrep, fedfomo,
            pooled]
  M: []
  k: [0, 1, 2]
  many:
    methods: [pfedla, local, fedavg]
    partitions: [split1]
    seed_count: 1
  by_dataset:
    emnist-digits: &emnist
      methods: [pfedla, heurpfedla, local, fedavg, per-fedavg, pfedme, pfedhn, fedrep, fedfomo]
      M: [4, 5, 7, 9]
      k: []
      few:
        one_seed: &baselines [per-fedavg, pfedme, pfedhn, fedbn, fedrep, fedfomo]
      many:
        rounds: 1000   # short
        methods: &with_many [pfedla-topm, local, fedavg, fedavg-ft]
        partitions: [split1, split2]
    emnist-digits-sample: *emnist
    cifar10:
      methods: &all_ten [pfedla, heurpfedla, local, fedavg, per-fedavg, pfedme, pfedhn, fedbn, fedrep,
                         fedfomo]
      M: [4, 5, 7, 9]
      k: []
      few: {one_seed: *baselines}
      # Short: one epoch a round in place of 20, and five times the published rate to make up for it.
      # At the published schedule, each of these 11 runs would take about two hours of one core.
      many:
        epochs: 1
        methods: *with_many
        partitions: [split1, split2]
        tuned: {pfedla-topm: &higher_rate {lr: 0.05}, local: *higher_rate, fedavg: *higher_rate,
                fedavg-ft: *higher_rate}
      heatmap: &short_heatmap {rounds: 100, evaluations: 20}   # short
    cifar100:
      methods: *all_ten
      k: []
      # Short, except for the one run that is still rising after 100 rounds.
      few: {rounds: 100, rounds_of: {split1: {fedbn: 600}}, evaluations: 20, one_seed: *all_ten}
      many: null
      heatmap: *short_heatmap
