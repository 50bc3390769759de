"""Writing and reading a package's folder."""
