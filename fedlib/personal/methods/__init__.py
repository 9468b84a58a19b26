"""One method to a file. Symbols are those of docs/personalized.md."""
