"""Finding a decoder's inputs and state, proving which short cuts it allows, and rewriting it as the step."""
