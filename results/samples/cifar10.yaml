# Every personalized method on a sample of CIFAR-10. README.md has the command.
extends: standard
seeds: 3
personal:
  origin: Settings are the standard profile's, tuned on FashionMNIST and not on this data.
  partitions: [split1]
  M: []
  k: []
  many: null
  few: {rounds: 40, samples: 600, evaluations: 4}
