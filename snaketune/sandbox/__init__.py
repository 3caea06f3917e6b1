"""Run the Python that a model writes, which is not to be trusted."""
