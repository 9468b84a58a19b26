"""`fedlib personalize` and `fedlib predict`: a model for each client. Start at `clients.py`."""
