"""Deciding how each node is split, from the constraints."""
