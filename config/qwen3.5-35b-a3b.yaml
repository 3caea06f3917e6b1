# A Qwen3.5 with experts and linear attention, 72 GB in bf16, on one H200. Its vision tower goes to
# the merged model unchanged. Planned: this has not been run on the published weights.
name: qwen3.5-35b-a3b
model:
  source: Qwen/Qwen3.5-35B-A3B
data:
  train: {source: AI-MO/NuminaMath-TIR, skip_bad_rows: true}
  too_long: drop
  # The samples have no reasoning of their own.
  template_variables: {enable_thinking: false}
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
  batch_size: 64
cluster:
  gpus_per_node: 1
  stages:
    prepare: {cpus: 4, memory_gb: 16, time: 1h}
    train: {cpus: 8, memory_gb: 128, time: 8h}
    merge: {cpus: 8, memory_gb: 32, time: 1h}
    generate: {cpus: 8, memory_gb: 128, time: 12h}
    grade: {cpus: 4, memory_gb: 16, time: 1h}
