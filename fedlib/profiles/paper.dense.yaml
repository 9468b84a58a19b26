dense: {dataset: cifar10, model: [resnet50], m: 5}
