"""Reading, casting and merging checkpoints as streams, without loading a model."""
