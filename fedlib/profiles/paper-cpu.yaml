# The part of pFedLA's published settings that 2 cores can finish, with none of them shrunk.
# docs/profiles.md explains every key.
extends: paper
notebooks: [09_pfedla, 10_heatmaps, 15_claims, 17_protocols]

personal:
  dataset: [fashion-mnist]
  # FedBN is left out. The CNN has no BatchNorm for grey images, so FedBN would equal FedAvg.
  methods: [pfedla, heurpfedla, local, fedavg, fedavg-ft, per-fedavg, pfedme, pfedhn, fedrep, fedfomo,
            pooled]
  M: []
  k: [0, 1, 2]
  many:
    methods: [pfedla, local, fedavg]
    partitions: [split1]
    seed_count: 1
