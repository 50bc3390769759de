"""The types, shapes and small elements of a node's results, as onnxruntime gives them."""
