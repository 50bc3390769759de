"""Training steps: the loss, the optimisers, their sharding, and checkpoints."""
