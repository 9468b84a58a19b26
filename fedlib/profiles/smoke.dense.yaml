dense:
  m: 4
  partitions: [homo, noniid-lk]
  training: {epochs: 4, batch_size: 16, lr: 0.05, samples: 150}
  recipe: {rounds: 4, steps: 6, batch: 32, latent: 32, width: 4, generator_lr: 0.03, bn_weight: 0.2,
           padding: 0, crop_pool: false, passes: 4, student_lr: 0.01, temperature: 4}
