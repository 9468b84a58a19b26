personal:
  batch_size: 8
  M: [2, 4]
  k: [0, 1]
  fixed:
    pfedme: {inner_steps: 1}
    pfedhn: {lr: 0.02, inner_steps: 2, width: 8}
  few: {clients: 3, rounds: 2, samples: 30, train: 16, evaluations: 2}
  many: {clients: 6, participation: 0.34, rounds: 2, samples: 30, train: 16, evaluations: 2}
  heatmap: {clients: 8, rounds: 4, samples: 30, train: 16, evaluations: 2}
