"""Finding and running ATC."""
