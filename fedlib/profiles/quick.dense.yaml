dense:
  training: {epochs: 6, batch_size: 32, lr: 0.05, samples: 700, test_images: 700, validation_images: 350}
  recipe: {rounds: 9, steps: 12, batch: 64, latent: 64, width: 4, generator_lr: 0.03, bn_weight: 0.2,
           padding: 0, crop_pool: false, passes: 4, student_lr: 0.01, temperature: 4}
