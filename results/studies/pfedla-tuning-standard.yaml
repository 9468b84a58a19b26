# Where the standard profile's settings come from: its own federations, stopped early.
extends: standard
personal:
  tuning: {partitions: [split1, split2]}
  few: {rounds: 60}
  many: {rounds: 200}
