privacy: {m: 10, epochs: 20, l1: [0.001, 0.003], l2: [0.03, 0.1], watermark: {owners: 2}}
