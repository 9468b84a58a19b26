# Makes every table and figure in minutes. The runs are too small to draw conclusions from.
# docs/profiles.md explains every key.
format: 1
dataset: fashion-mnist
seeds: [0, 1, 2]

oneshot:
  training:
    {epochs: 5, batch_size: 16, lr: 0.03, samples: 120, test_images: 500, validation_images: 200,
     probabilities: true}
  main: {m: 40}
  layers: {model: [vgg-small], m: 10}
  ensembles: [{}, {model: [lenet, vgg-small], m: 20, partitions: [noniid-lds]}]
  timing: [{partitions: [noniid-lk]}]
  sweeps: [{clients: [10, 20, 40], partitions: [noniid-lds]}]
  shared_start: {partitions: [homo]}
  shared_oracle: true
  timed_images: 256
  draws: 5

dense:
  m: 3
  partitions: [homo, noniid-lds]
  training: {epochs: 5, batch_size: 32, lr: 0.05, samples: 700, test_images: 400, validation_images: 200}
  recipe: {rounds: 6, steps: 9, batch: 48, latent: 64, width: 4, generator_lr: 0.03, bn_weight: 0.2,
           padding: 0, crop_pool: false, passes: 4, student_lr: 0.01, temperature: 4}

privacy: {m: 8, epochs: 10, l1: [0.003, 0.01], l2: [0.03, 0.1], watermark: {owners: 1}}

coverage:
  K: [3, 5, 10, 20]
  field:
    alphas: [0.1, 0.5]
    training: {epochs: 6, batch_size: 16, lr: 0.03, least: 10, samples: 200, test_images: 500}
  other_data:
    - dataset: digits
      alphas: [0.1, 0.5]
      training: {epochs: 20, batch_size: 16, lr: 0.02, least: 10}

personal:
  # The `tuned` blocks are the winners in results/studies/pfedla-tuning-quick.csv.
  origin: Settings were tuned on validation data of FashionMNIST.
  batch_size: 16
  k: [0, 1, 4]
  fixed:
    pfedme: {inner_steps: 2}
    pfedhn: {lr: 0.02, inner_steps: 2, width: 32}
  few:
    clients: 10
    rounds: 20
    samples: 200
    train: 48
    evaluations: 5
    tuned:
      pfedla: {lr: 0.1, hyper_lr: 37.5}
      heurpfedla: {lr: 0.1, hyper_lr: 37.5}
      pfedla-auto: {lr: 0.17}
      local: {lr: 0.0311}
      fedavg: {lr: 0.17}
      fedavg-ft: {lr: 0.1, finetune: 0.5}
      per-fedavg: {lr: 0.0322, meta_lr: 0.169}
      per-fedavg-hf: {lr: 0.0322, meta_lr: 0.169}
      pfedme: {lr: 0.1, personal_lr: 0.02}
      pfedhn: {lr: 0.0621, hyper_lr: 0.03}
      fedbn: {lr: 0.0965}
      fedrep: {lr: 0.17}
      fedfomo: {lr: 0.0965}
  many:
    clients: 100
    participation: 0.1
    seed_count: 1
    rounds: 40
    samples: 60
    train: 32
    evaluations: 4
    tuned:
      pfedla: {lr: 0.1, hyper_lr: 375.0}
      heurpfedla: {lr: 0.311, hyper_lr: 75.0}
      pfedla-auto: {lr: 0.3}
      local: {lr: 0.0965}
      fedavg: {lr: 0.0965}
      fedavg-ft: {lr: 0.1, finetune: 0.5}
      per-fedavg: {lr: 0.0322, meta_lr: 0.169}
      per-fedavg-hf: {lr: 0.0322, meta_lr: 0.169}
      pfedme: {lr: 0.1, personal_lr: 0.02}
      pfedhn: {lr: 0.02, hyper_lr: 0.03}
      fedbn: {lr: 0.17}
      fedrep: {lr: 0.17}
      fedfomo: {lr: 0.17}
      pfedla-topm: {lr: 0.1, hyper_lr: 37.5}
  heatmap_rate: 0.7
  heatmap:
    clients: 8
    rounds: 24
    samples: 200
    train: 96
    evaluations: 8
    tuned:
      pfedla: {lr: 0.1, hyper_lr: 30.0}

protocols:
  larger: 192
  schedules:
    - {clients: 10, method: fedavg, rounds: 16, rounds_if_larger: 5, settings: {lr: 0.2}}
    - {clients: 10, method: local, rounds: 8, rounds_if_larger: 3, settings: {lr: 0.1}}
    - {clients: 10, method: pfedla, rounds: 8, rounds_if_larger: 3, settings: {lr: 0.1, hyper_lr: 10}}
