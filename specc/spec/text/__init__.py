"""A spec as people write it: the shorthand in YAML or JSON."""
