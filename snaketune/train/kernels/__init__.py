"""Triton kernels. They are imported only on a GPU, and each has a plain form in the folder above."""
