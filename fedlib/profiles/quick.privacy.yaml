privacy: {m: 10, epochs: 15, l1: [0.003, 0.01], l2: [0.03, 0.1], watermark: {owners: 2}}
