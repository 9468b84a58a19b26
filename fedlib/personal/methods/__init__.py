"""One method to a file. Symbols are those of docs/personalized.md.

A model is one flat row. Its first `net.P` entries are the trainable parameters, and the rest are
buffers, such as BatchNorm's running statistics.
"""
