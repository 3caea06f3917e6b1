"""The model as it is trained: transformers' modules, run on packed samples."""
