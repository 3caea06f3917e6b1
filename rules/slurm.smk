# Makes `executor: slurm` mean our subclass, which restarts jobs and takes over an earlier run's.

import importlib.util

_source = importlib.util.spec_from_file_location("slurm_executor", ROOT / "rules/slurm_executor.py")
_source.loader.exec_module(importlib.util.module_from_spec(_source))
