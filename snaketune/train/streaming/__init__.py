"""Train a model that does not fit the GPU, by copying each layer in while the one before runs."""
