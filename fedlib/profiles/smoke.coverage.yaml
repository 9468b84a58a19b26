coverage: {K: [2, 3, 5]}
