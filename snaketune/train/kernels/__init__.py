"""Triton kernels. Imported only on a GPU. Each has a plain form in the folder above."""
