"""What the ranks do for the server: they take its orders between steps, and carry them out together."""
