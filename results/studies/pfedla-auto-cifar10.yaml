# The same study with the baselines tuned on a sample of CIFAR-10. Name the data with --dataset.
extends: pfedla-auto.yaml
personal:
  few:
    tuned:
      local: {lr: 0.02}
      fedavg-ft: {lr: 0.1, finetune: 0.3}
