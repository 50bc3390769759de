"""The order of a plan's nodes and collectives."""
