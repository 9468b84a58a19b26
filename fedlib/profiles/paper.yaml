# The published settings. This needs a GPU. DeDES's and DENSE's training settings are left out,
# because the published ones are those keys' defaults.
# docs/profiles.md explains every key.
format: 1
dataset: fashion-mnist
seeds: [0, 1, 2]

oneshot:
  training: {checkpoints: false}
  main: {dataset: emnist-balanced, model: [vgg5], m: 100, K: 50}
  filtering: {dataset: svhn, model: [resnet18], m: 200, K: 80}
  layers: {dataset: emnist-letters, model: [vgg5], m: 200, K: 120}
  reductions: {dataset: cifar10, model: [resnet50], m: 50, K: 30}
  clusterings: {dataset: cifar10, model: [resnet50], m: 100, K: 60}
  # The paper names no architecture for Figure 3 or Table 7.
  team_sizes: {dataset: emnist-balanced, model: [vgg5], m: 400}
  enumeration: {dataset: emnist-digits, model: [vgg5]}
  ensembles:
    - {dataset: emnist-digits, model: [resnet50], m: 400, K: 150}
    - {dataset: emnist-letters, model: [vgg5], m: 200, K: 120}
    - {dataset: emnist-letters, model: [resnet50], m: 200, K: 120}
    - {dataset: emnist-balanced, model: [resnet50], m: 100, K: 50}
    - {dataset: cifar10, model: [densenet121], m: 200, K: 100}
    - {dataset: cifar100, model: [dla], m: 20, K: 12}
    - {dataset: emnist-digits, model: [vgg5, resnet50], m: 400, K: 250}
    - {dataset: emnist-letters, model: [vgg5, resnet50], m: 400, K: 200}
  one_market: {dataset: cifar10, model: [densenet121], m: 200, K: 100, partitions: [noniid-lds]}
  timing:
    - {dataset: emnist-letters, model: [vgg5], m: 400, K: 200, partitions: [noniid-lk]}
    - {dataset: femnist, model: [resnet18], m: 3597, K: 100, partitions: [natural]}
  sweeps:
    - {dataset: emnist-digits, model: [vgg5, resnet50], clients: [100, 200, 400]}
    - {dataset: emnist-letters, model: [vgg5, resnet50], clients: [100, 200, 400]}
    - {dataset: emnist-balanced, model: [vgg5, resnet50], clients: [100, 200, 400]}
    - {dataset: cifar10, model: [resnet50, densenet121], clients: [50, 100, 200]}
    - {dataset: cifar100, model: [resnet50, dla], clients: [5, 10, 20]}

dense: {dataset: cifar10, model: [resnet50], m: 5}

privacy: {m: 20, l1: [1.0e-5, 1.0e-4, 1.0e-3], l2: [0.002, 0.01, 0.05]}

coverage:
  K: [3, 5, 10, 20, 50]
  field: {m: 10, training: {batch_size: 64, lr: 0.01, least: 10}}
  other_data:
    # These values are those of Co-Boosting's code. docs/coverage.md says what still differs.
    - dataset: cifar10
      model: [cnn-wide]
      shared_start: true
      alphas: [0.05, 0.1, 0.3]
      seed_count: 5
      training: {epochs: 100, batch_size: 128, lr: 0.01, weight_decay: 0, least: 10,
                 loss: "fedlib.oneshot.augmentation:augmented_loss"}
    # No part of Coverage was chosen on this dataset. It trains as `field` does.
    - dataset: mnist
      alphas: [0.05, 0.1, 0.3]
      seed_count: 5
      training: {epochs: 200, batch_size: 64, lr: 0.01, least: 10}

personal:
  dataset: [emnist-digits, fashion-mnist, cifar10, cifar100]
  model: cnn
  readings: [pfedla-topm, pfedla-uploads]
  lr: 0.005
  rates: {cifar10: 0.01, cifar100: 0.01}
  # The paper does not say how many images a client has. Notebook 09 infers it from the published
  # accuracy of training alone. See docs/departures.md.
  client_images:
    {emnist-digits: 100, emnist-digits-sample: 100, fashion-mnist: 100, cifar10: 200, cifar100: 400}
  calibration: [35, 70, 140, 280]
  origin: >-
    Settings are the published ones, else the baselines' own defaults. Unpublished rates and FedRep's
    body epochs had four trials each, on validation data with 10 clients (see docs/tuning.md). We
    inferred a client's size.
  fixed:
    per-fedavg-hf: {meta_lr: 0.001}
    pfedhn: {lr: 0.005}
    fedrep: {head_epochs: 10, body_epochs: 1}
  few:
    clients: 10
    rounds: 600
    epochs: 10
    evaluations: 60
    tuned:
      pfedla: {hyper_lr: 1.5}
      heurpfedla: {hyper_lr: 0.06}
      fedavg-ft: {finetune: 0.5}
      per-fedavg: {meta_lr: 0.03}
      pfedhn: {hyper_lr: 0.00965}
      fedrep: {body_epochs: 1}
  many:
    clients: 100
    participation: 0.1
    rounds: 2500
    epochs: 20
    evaluations: 50
    # These were tuned with 10 clients. Where 100 models are mixed, hyper_lr is ten times as high:
    # each weight is then a tenth as large, and so is the gradient of its logit.
    tuned:
      pfedla: {hyper_lr: 15.0}
      heurpfedla: {hyper_lr: 0.6}
      pfedla-topm: {hyper_lr: 1.5}
      pfedla-uploads: {hyper_lr: 1.5}
      fedavg-ft: {finetune: 0.5}
      per-fedavg: {meta_lr: 0.03}
      pfedhn: {hyper_lr: 0.00965}
      fedrep: {body_epochs: 1}
  heatmap:
    clients: 8
    rounds: 600
    epochs: 10
    evaluations: 60
    tuned:
      pfedla: {hyper_lr: 1.5}
  # The `tuned` values above are Fashion-MNIST's. Another dataset takes them until it has its own.
  by_dataset:
    emnist-digits: &emnist
      calibration: [35, 49, 70, 98, 140]
      few:
        tuned:
          pfedla: {hyper_lr: 1.5}
          heurpfedla: {hyper_lr: 0.06}
          per-fedavg: {meta_lr: 0.0711}
          pfedhn: {hyper_lr: 0.00311}
          fedrep: {body_epochs: 5}
    emnist-digits-sample: *emnist
    # No size here leaves fewer than 12 images for an epoch's last batch. BatchNorm does badly on so
    # few, which would pass for an effect of the size.
    cifar10:
      calibration: [112, 140, 210, 280]
      few:
        tuned:
          pfedla: {hyper_lr: 1.5}
          heurpfedla: {hyper_lr: 1.5}
          per-fedavg: {meta_lr: 0.03}
          pfedhn: {hyper_lr: 0.03}
          fedrep: {body_epochs: 5}
    cifar100:
      calibration: [210, 280, 350]
      dominances: [16, 24, 32, 64]
      few:
        dominance: 24
        tuned:
          pfedla: {hyper_lr: 1.5}
          heurpfedla: {hyper_lr: 1.5}
          per-fedavg: {meta_lr: 0.03}
          pfedhn: {hyper_lr: 0.00965}
          fedrep: {body_epochs: 10}
      many: {dominance: 24}

# This section is ours, not the paper's.
# - Higher learning rates get as far as the published schedule in far fewer epochs. Notebook 17
#   checks that they end at a like accuracy.
# - Local's clients never exchange anything, so their number does not matter, and it runs with 10.
# - Per-FedAvg gets twice FedAvg's rounds, since each of its updates takes two batches.
# - No run has more rounds than the paper's 2,500.
protocols:
  swapped: mnist
  swapped_images: 50
  swapped_sizes: [30, 40, 50, 70]
  pool: 100
  pools: [40, 50, 70, 100, 150]
  sizes: [192, 416]   # the dataset is too small to give 100 clients more, if they share none
  schedules:
    - {clients: 10, method: fedavg, rounds: 600, rounds_if_larger: 200, settings: {lr: 0.1}}
    - {clients: 10, method: local, rounds: 200, rounds_if_larger: 60, settings: {lr: 0.1}}
    - {clients: 10, method: per-fedavg, rounds: 1200, rounds_if_larger: 400,
       settings: {lr: 0.005, meta_lr: 0.1}}
    - {clients: 10, method: pfedla, rounds: 300, rounds_if_larger: 100, settings: {lr: 0.1, hyper_lr: 1.5}}
    - {clients: 100, participation: 0.1, method: fedavg, rounds: 1400, rounds_if_larger: 300,
       settings: {lr: 0.1}}
    - {clients: 100, participation: 0.1, method: per-fedavg, rounds: 2500, rounds_if_larger: 600,
       settings: {lr: 0.005, meta_lr: 0.1}}
    - {clients: 100, participation: 0.1, method: pfedla-topm, rounds: 2500, rounds_if_larger: 600,
       settings: {lr: 0.1, hyper_lr: 1.5}}
  controls:
    emnist-digits:
      - {clients: 10, method: fedavg, rounds: 300, settings: {lr: 0.1}}
      - {clients: 10, method: per-fedavg, rounds: 600, settings: {lr: 0.005, meta_lr: 0.1}}
    cifar10:
      - {clients: 10, method: fedavg, rounds: 200, settings: {lr: 0.05}}
      - {clients: 10, method: per-fedavg, rounds: 400, settings: {lr: 0.01, meta_lr: 0.05}}
