oneshot:
  training:
    {epochs: 8, batch_size: 32, lr: 0.05, samples: 240, test_images: 1000, validation_images: 500,
     probabilities: true}
  main: {m: 40}
  layers: {model: [vgg-small], m: 16}
  ensembles: [{}, {model: [lenet, vgg-small], m: 20}]
  timing: [{partitions: [noniid-lk]}]
  sweeps: [{clients: [10, 20, 40], partitions: [noniid-lds]}]
  shared_start: {partitions: [homo]}
  shared_oracle: true
  timed_images: 256
