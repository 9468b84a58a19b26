oneshot:
  training: {checkpoints: false}
  main: {dataset: emnist-balanced, model: [vgg5], m: 100, K: 50}
  filtering: {dataset: svhn, model: [resnet18], m: 200, K: 80}
  layers: {dataset: emnist-letters, model: [vgg5], m: 200, K: 120}
  reductions: {dataset: cifar10, model: [resnet50], m: 50, K: 30}
  # The paper names no architecture for Figure 3 or Table 7.
  team_sizes: {dataset: emnist-balanced, model: [vgg5], m: 400}
  enumeration: {dataset: emnist-digits, model: [vgg5]}
  ensembles:
    - {dataset: emnist-digits, model: [resnet50], m: 400, K: 150}
    - {dataset: emnist-letters, model: [vgg5], m: 200, K: 120}
    - {dataset: emnist-letters, model: [resnet50], m: 200, K: 120}
    - {dataset: emnist-balanced, model: [resnet50], m: 100, K: 50}
    - {dataset: cifar10, model: [densenet121], m: 200, K: 100}
    - {dataset: cifar100, model: [dla], m: 20, K: 12}
    - {dataset: emnist-digits, model: [vgg5, resnet50], m: 400, K: 250}
    - {dataset: emnist-letters, model: [vgg5, resnet50], m: 400, K: 200}
  timing:
    - {dataset: emnist-letters, model: [vgg5], m: 400, K: 200, partitions: [noniid-lk]}
    - {dataset: femnist, model: [resnet18], m: 3597, K: 100, partitions: [natural]}
  sweeps:
    - {dataset: emnist-digits, model: [vgg5, resnet50], clients: [100, 200, 400]}
    - {dataset: emnist-letters, model: [vgg5, resnet50], clients: [100, 200, 400]}
    - {dataset: emnist-balanced, model: [vgg5, resnet50], clients: [100, 200, 400]}
    - {dataset: cifar10, model: [resnet50, densenet121], clients: [50, 100, 200]}
    - {dataset: cifar100, model: [resnet50, dla], clients: [5, 10, 20]}
