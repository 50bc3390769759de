"""The graph that the compiler works on: onnx-ir's, with symbolic shapes, lazy weights and one builder."""
