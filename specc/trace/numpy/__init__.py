"""How each of NumPy's functions is traced."""

from specc.trace.numpy import functions, indexing, reductions, ufuncs  # noqa: F401 - each registers its functions
