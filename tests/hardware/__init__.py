"""Kernels and instruction-level cases that hold the interpreter to what a GPU computes."""
