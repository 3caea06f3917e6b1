"""From a config to the steps that must run. Imports neither torch nor Snakemake."""
