"""Gradients, as nodes that are added to a graph."""
