"""Generating text from a decoder's bundle or package."""
