"""Joining the graphs of an encoder, an embedding and a decoder into one model, which is then planned as any other."""
