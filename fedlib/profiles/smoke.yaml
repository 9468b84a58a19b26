# Runs each notebook in seconds and offline, for tests. Its numbers mean nothing.
# docs/profiles.md explains every key.
format: 1
dataset: digits
seeds: [0]

oneshot:
  training: {epochs: 3, batch_size: 16, lr: 0.05, samples: 80, test_images: 150, probabilities: true}
  main: {m: 10}
  layers: {model: [vgg-small], m: 6}
  ensembles: [{}, {model: [lenet, vgg-small], partitions: [noniid-lds]}]
  timing: [{partitions: [noniid-lk]}]
  sweeps: [{clients: [5, 10], partitions: [noniid-lds]}]
  shared_start: {partitions: [homo]}
  shared_oracle: true
  timed_images: 200
  draws: 2

dense:
  m: 4
  partitions: [homo, noniid-lk]
  training: {epochs: 4, batch_size: 16, lr: 0.05, samples: 150}
  recipe: {rounds: 4, steps: 6, batch: 32, latent: 32, width: 4, generator_lr: 0.03, bn_weight: 0.2,
           padding: 0, crop_pool: false, passes: 4, student_lr: 0.01, temperature: 4}

privacy:
  l1: [0.003]
  l2: [0.1]
  weight_noise: [0.5, 2]
  output_noise: [3]
  watermark: {owners: 1, passes: 15}

coverage:
  K: [2, 3, 5]
  field: {m: 4, alphas: [0.1, 0.5], training: {epochs: 3, batch_size: 8, lr: 0.02, samples: 80, test_images: 150}}
  other_data:
    - {m: 4, alphas: [0.1, 0.5], training: {epochs: 3, batch_size: 8, lr: 0.02, samples: 80, test_images: 150}}

personal:
  batch_size: 8
  readings: [pfedla-uploads]
  M: [2, 4]
  k: [0, 1]
  calibration: [2]
  fixed:
    pfedme: {inner_steps: 1}
    pfedhn: {lr: 0.02, inner_steps: 2, width: 8}
  few: {clients: 3, rounds: 2, samples: 30, train: 16, evaluations: 2}
  many: {clients: 6, participation: 0.34, rounds: 2, samples: 30, train: 16, evaluations: 2}
  heatmap: {clients: 8, rounds: 4, samples: 30, train: 16, evaluations: 2}

protocols:
  made_for: digits
  images: 20
  pool: 12
  pools: [12]
  larger: 30
  schedules:
    - {clients: 3, method: fedavg, rounds: 2, rounds_if_larger: 1, settings: {lr: 0.1}}
    - {clients: 3, method: per-fedavg, rounds: 2, rounds_if_larger: 1, settings: {lr: 0.05}}
