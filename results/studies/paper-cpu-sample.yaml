# The profile behind the committed results/paper-cpu. It is `paper-cpu`, but with a sample of EMNIST
# Digits in place of the official file, which we could not download. See docs/datasets.md.
extends: paper-cpu
personal:
  dataset: [emnist-digits-sample, fashion-mnist, cifar10, cifar100]
protocols:
  controls:
    emnist-digits: []
    emnist-digits-sample:
      - {clients: 10, method: fedavg, rounds: 300, settings: {lr: 0.1}}
      - {clients: 10, method: per-fedavg, rounds: 600, settings: {lr: 0.005, meta_lr: 0.1}}
