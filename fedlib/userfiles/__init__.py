"""Both papers' methods, on your own checkpoints and your own clients' data."""
