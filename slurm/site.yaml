# Your cluster, set once for every run. A run's own `cluster:` section overrides this file.
# What stays empty is left to Slurm's defaults. config/README.md lists every key.
cluster:
  partition:
  account:
  gpu_type:

  # Any stage can override them: download, cast, prepare, train, merge, generate, grade.
  # stages:
  #   cast: {partition: cpu}
  #   train:
  #     qos: long
  #     setup: [module load cuda]
  #   download: {local: false}  # as a job, if compute nodes reach the internet
