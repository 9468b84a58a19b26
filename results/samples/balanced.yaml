# Table 6 at its published m and K, on a sample of EMNIST Balanced. README.md has the command.
extends: standard
seeds: 3
oneshot:
  training: {validation_images: 0, checkpoints: false}
  main: {m: 100, K: 50}
  ensembles: [{K: 50}]
