"""The library behind snaketune's workflow and scripts.

Every module here is private. The public interface is the targets, the config keys, the scripts'
flags and the stored files: see docs/architecture.md.
"""

__version__ = "0.1.0"
__all__: list[str] = []
