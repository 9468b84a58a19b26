# Table 6 and Coverage on a sample of EMNIST Letters. README.md has the command.
extends: standard
seeds: 3
oneshot:
  training: {epochs: 10, test_images: 2000, validation_images: 0, checkpoints: false}
  main: {m: 50}
  ensembles: [{}]
  sweeps: [{clients: [10, 50], partitions: [noniid-lds]}]
  shared_start: {m: 10}
coverage: {K: [3, 5, 10, 25]}
