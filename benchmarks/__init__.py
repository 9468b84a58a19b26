"""Speed and memory, each beside its baseline in the same run. Run `make bench` when idle."""
