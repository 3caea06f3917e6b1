"""Low-level operators. All but groups.py need Triton, so they are imported where they run."""
