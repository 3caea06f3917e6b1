"""Llama 2 and 3, and models that share their class, such as SmolLM2."""

from snaketune.models.families.family import Family

LLAMA = Family(("llama",))
