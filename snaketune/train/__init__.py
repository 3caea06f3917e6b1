"""LoRA training: one loop (loop.py), and two engines that run its steps.

All but launch.py also runs under ColossalAI's older transformers.
"""
