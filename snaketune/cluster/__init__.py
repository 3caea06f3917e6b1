"""Running on a cluster: what jobs ask Slurm for, and how ranks are launched."""
