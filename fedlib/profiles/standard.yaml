# The runs behind results/standard: small networks, but 100 clients, more seeds and longer training
# than under quick. They take hours on 2 cores.
# docs/profiles.md explains every key.
format: 1
dataset: fashion-mnist
seeds: [0, 1, 2]

oneshot:
  training:
    {epochs: 12, batch_size: 32, lr: 0.05, samples: 700, test_images: 5000, validation_images: 2000,
     probabilities: true}
  main: {m: 100}
  layers: {model: [vgg-small], m: 30}
  ensembles: [{}, {model: [lenet, vgg-small], m: 40}]
  timing: [{partitions: [noniid-lk]}, {K: 10, partitions: [noniid-lds]}]
  sweeps: [{clients: [10, 30, 100], partitions: [noniid-lds]}]
  shared_start: {partitions: [homo]}
  shared_oracle: true
  seed_count: 10
  enumeration: {seed_count: 30}

dense:
  training: {epochs: 10, batch_size: 32, lr: 0.05, samples: 4000, validation_images: 1000}
  recipe: {rounds: 20, steps: 15, batch: 64, latent: 64, width: 4, generator_lr: 0.03, bn_weight: 0.2,
           padding: 0, crop_pool: false, passes: 4, student_lr: 0.01, temperature: 4}

privacy: {m: 20, l1: [0.003, 0.01], l2: [0.03, 0.1]}

coverage:
  K: [3, 5, 10, 20, 50]
  field: {training: {epochs: 30, batch_size: 64, lr: 0.01, least: 10}, seed_count: 5}

personal:
  # The `tuned` blocks are the winners in results/studies/pfedla-tuning-standard.csv.
  origin: Settings were tuned on validation data of FashionMNIST, in shorter runs.
  batch_size: 16
  readings: [pfedla-topm, pfedla-uploads]
  k: [0, 1, 3, 5]
  calibration: [35, 70, 140, 280]
  fixed:
    pfedme: {inner_steps: 2}
    pfedhn: {lr: 0.02, inner_steps: 4, width: 32}
  few:
    clients: 10
    seed_count: 10
    rounds: 100
    samples: 1000
    train: 128
    evaluations: 10
    tuned:
      pfedla: {lr: 0.05, hyper_lr: 1.5}
      heurpfedla: {lr: 0.1, hyper_lr: 0.3}
      pfedla-auto: {lr: 0.3}
      local: {lr: 0.1}
      fedavg: {lr: 0.2}
      fedavg-ft: {lr: 0.1, finetune: 0.6}
      per-fedavg: {lr: 0.05, meta_lr: 0.4}
      per-fedavg-hf: {lr: 0.05, meta_lr: 0.2}
      pfedme: {lr: 0.1, personal_lr: 0.04}
      pfedhn: {lr: 0.04, hyper_lr: 0.03}
      fedbn: {lr: 0.3}
      fedrep: {lr: 0.3}
      fedfomo: {lr: 0.17}
  many:
    clients: 100
    participation: 0.1
    seed_count: 5
    rounds: 400
    samples: 300
    train: 64
    evaluations: 8
    tuned:
      pfedla: {lr: 0.1, hyper_lr: 15.0}
      heurpfedla: {lr: 0.1, hyper_lr: 0.6}
      pfedla-auto: {lr: 0.15}
      local: {lr: 0.1}
      fedavg: {lr: 0.3}
      fedavg-ft: {lr: 0.2, finetune: 0.6}
      per-fedavg: {lr: 0.05, meta_lr: 0.4}
      per-fedavg-hf: {lr: 0.05, meta_lr: 0.1}
      pfedme: {lr: 0.2, personal_lr: 0.04}
      pfedhn: {lr: 0.04, hyper_lr: 0.01}
      fedbn: {lr: 0.15}
      fedrep: {lr: 0.05}
      fedfomo: {lr: 0.0311}
      pfedla-topm: {lr: 0.1, hyper_lr: 1.5}
      pfedla-uploads: {lr: 0.1, hyper_lr: 7.5}
  heatmap_rate: 0.3
  heatmap:
    clients: 8
    seed_count: 10
    rounds: 60
    samples: 1000
    train: 320
    evaluations: 20
    tuned:
      pfedla: {lr: 0.1, hyper_lr: 30.0}
