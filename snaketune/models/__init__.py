"""Building transformers models from checkpoint folders."""
