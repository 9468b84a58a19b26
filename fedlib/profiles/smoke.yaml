format: 1
dataset: digits
seeds: [0]
