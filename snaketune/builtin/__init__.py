"""Models and data that the project generates itself, named `builtin:...` in a config."""
