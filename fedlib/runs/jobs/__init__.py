"""The kinds of training job, each a frozen spec."""
