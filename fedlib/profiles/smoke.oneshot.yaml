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
