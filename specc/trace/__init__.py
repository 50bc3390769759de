"""The Python front end. It traces a function into an annotated ONNX model, and hands that to the compiler."""

from specc.trace import numbers, numpy  # noqa: F401 - they register the tracers
