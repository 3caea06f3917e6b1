"""LoRA training. Read stages.py, then loop.py; docs/extending-training.md maps the rest.

What a rank imports must also run under ColossalAI's older transformers.
"""
