"""Passes that turn the exporters' many spellings of one idea into one form."""
