personal:
  batch_size: 16
  k: [0, 1, 3, 5]
  fixed:
    pfedme: {inner_steps: 2}
    pfedhn: {lr: 0.02, inner_steps: 4, width: 32}
  few: {clients: 10, rounds: 30, samples: 600, train: 64, evaluations: 6}
  many: {clients: 100, participation: 0.1, rounds: 40, samples: 100, train: 48, evaluations: 4}
  heatmap: {clients: 8, rounds: 60, samples: 600, train: 160, evaluations: 12}
