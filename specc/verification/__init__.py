"""Proving a bundle against its source model: making inputs, comparing, and locating a difference."""
