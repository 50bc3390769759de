"""Pipeline stages: where to cut, and which stage runs each node."""
