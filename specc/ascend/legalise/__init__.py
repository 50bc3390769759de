"""Rewriting a rank's graph into what ATC parses and HCCL runs."""
