"""What runs segments and moves tensors on the host: onnxruntime, in one process or under MPI."""
