"""Turning annotations into constraints on values and nodes."""
