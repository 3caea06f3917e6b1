"""Streaming a new model folder to disk, a shard at a time."""
