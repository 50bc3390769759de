"""Finding and reading a model: files, folders, the hub, its weights and the text files beside it."""
