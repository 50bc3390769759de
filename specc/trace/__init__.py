"""The Python front end. It traces a function into an annotated ONNX model, and hands that to the compiler."""

from specc.trace import numpy  # noqa: F401 - it registers the tracers
