# Snakemake's profile for `--profile slurm`. Your partition, account and GPU type go in site.yaml.
executor: slurm
jobs: 64

# The shortest pause between two looks at the queue. It grows to 30 s while nothing happens.
seconds-between-status-checks: 2

# Training requeues itself near its time limit, which a site's default may not allow.
slurm-requeue: true

# For rules of your own. sacct needs accounting, and without it Snakemake waits for ever.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5

# A script on standard input passes through no second shell.
slurm-pass-command-as-script: true

# A shared file system can be slow to show what another node wrote.
latency-wait: 60
show-failed-logs: true

# Without this, Snakemake asks for 1,000 MB wherever the config sets no memory_gb.
default-resources:
  mem_mb: 0
  disk_mb: 0
