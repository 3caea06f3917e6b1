"""A LoRA adapter on disk, and the update that it makes to each weight."""
