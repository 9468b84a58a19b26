dense:
  training: {epochs: 10, batch_size: 32, lr: 0.05, samples: 4000, validation_images: 1000}
  recipe: {rounds: 50, steps: 20, batch: 64, latent: 64, width: 8, generator_lr: 0.03, bn_weight: 0.2,
           padding: 0, crop_pool: false, passes: 3, student_lr: 0.01, temperature: 4}
