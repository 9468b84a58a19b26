"""`fedlib select`: from a folder of trained models to a team. Start at `selection.py`."""
