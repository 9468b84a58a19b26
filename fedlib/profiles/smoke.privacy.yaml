privacy:
  l1: [0.003]
  l2: [0.1]
  weight_noise: [0.5, 2]
  output_noise: [3]
  watermark: {owners: 1, passes: 15}
