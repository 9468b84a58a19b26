coverage: {K: [3, 5, 10, 20, 50]}
