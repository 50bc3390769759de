"""The user's model as a file: opening it, bounding its size, and hashing it."""
