"""Matching a spec's patterns and layouts to a graph."""
