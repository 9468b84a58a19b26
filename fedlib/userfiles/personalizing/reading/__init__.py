"""From a user's table, arrays or images to each client's training, validation and test samples."""
