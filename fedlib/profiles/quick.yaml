format: 1
dataset: fashion-mnist
seeds: [0, 1]
