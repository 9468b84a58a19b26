personal:
  k: [0, 1, 2, 3, 5]
  fixed:
    pfedme: {inner_steps: 2}
    pfedhn: {lr: 0.02, inner_steps: 4, width: 32}
  few: {clients: 10, rounds: 300, samples: 1000, train: 192, evaluations: 20}
  many: {clients: 100, participation: 0.1, rounds: 600, samples: 300, train: 96, evaluations: 15}
  heatmap: {clients: 8, rounds: 120, samples: 1000, train: 320, evaluations: 24}
