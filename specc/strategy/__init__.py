"""What adds annotations for the user: the presets, and the search."""
