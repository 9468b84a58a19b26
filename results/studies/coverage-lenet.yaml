# The frozen evaluation of Coverage, on seeds that its development never saw. See docs/coverage.md.
extends: standard
seeds: [11, 12, 13]
oneshot:
  draws: 1
  main: {model: [lenet], m: 100}
  training: {epochs: 10, batch_size: 32, lr: 0.05, samples: null, test_images: 2000,
             validation_images: 0, checkpoints: false}
coverage: {K: [5, 10, 20]}
