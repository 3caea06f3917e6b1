"""The library behind snaketune's workflow and scripts.

Only `SNAKEFILE` is public, for `include:` and `module`. The rest of the interface is the targets,
the config keys, the commands' flags and the stored files: see docs/architecture.md.
"""

from pathlib import Path

__version__ = "0.2.0"
__all__ = ["SNAKEFILE"]

ROOT = Path(__file__).absolute().parents[1]
"""Holds the Snakefile, rules/, scripts/ and this package, in a checkout and in a wheel alike."""
SNAKEFILE = str(ROOT / "Snakefile")
