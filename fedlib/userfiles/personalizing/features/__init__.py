"""How a sample becomes a model's input, and whether new samples still look like training's."""
