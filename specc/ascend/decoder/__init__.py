"""Decoders for any prompt: static shapes, and a cache that the models only read."""
