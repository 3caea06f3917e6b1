# gpt-oss-20b on one 80 GB GPU. Its experts are tuned too, and stay in MXFP4 meanwhile. Both models
# are scored in bf16, at 42 GB each. Planned: this has not been run on the published weights.
name: gpt-oss-20b
model:
  source: openai/gpt-oss-20b
data:
  train: {source: AI-MO/NuminaMath-TIR, skip_bad_rows: true}
  too_long: drop
  # The samples have no reasoning of their own.
  template_variables: {reasoning_effort: low}
lora:
  rank: 8
train:
  lr: 2e-4
  epochs: 1
  samples_per_step: 64
eval:
  sets: [gsm8k, math500]
  run_code: true
  max_new_tokens: 4096
  batch_size: 32
cluster:
  gpus_per_node: 1
  stages:
    prepare: {cpus: 4, memory_gb: 16, time: 1h}
    train: {cpus: 8, memory_gb: 64, time: 8h}
    merge: {cpus: 8, memory_gb: 32, time: 1h}
    generate: {cpus: 8, memory_gb: 96, time: 12h}
    grade: {cpus: 4, memory_gb: 16, time: 1h}
