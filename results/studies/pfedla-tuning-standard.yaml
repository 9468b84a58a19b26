# Where the standard profile's settings come from: its own federations, stopped half way.
extends: standard
personal:
  tuning: {partitions: [split1, split2]}
  few: {rounds: 60}
  many: {rounds: 200}
