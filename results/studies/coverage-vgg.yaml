# The same with another architecture, trained three times as long on smaller clients.
extends: coverage-lenet.yaml
seeds: [11]
oneshot:
  main: {model: [vgg-small], partitions: [noniid-lds, noniid-lk]}
  training: {epochs: 30, samples: 200, test_images: 1000}
