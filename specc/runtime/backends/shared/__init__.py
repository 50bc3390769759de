"""AllReduce as an operator of onnxruntime, for the ranks of one host. It is the only compiled part, and is optional."""
