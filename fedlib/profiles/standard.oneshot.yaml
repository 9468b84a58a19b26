oneshot:
  training:
    {epochs: 15, batch_size: 32, lr: 0.05, samples: 700, test_images: 5000, validation_images: 2000,
     probabilities: true}
  main: {m: 100}
  layers: {model: [vgg-small], m: 50}
  ensembles: [{}, {model: [lenet, vgg-small]}]
  timing: [{partitions: [noniid-lk]}, {K: 10, partitions: [noniid-lds]}]
  sweeps: [{clients: [10, 30, 100], partitions: [noniid-lds]}]
  shared_start: {partitions: [homo, noniid-lds]}
  shared_oracle: true
