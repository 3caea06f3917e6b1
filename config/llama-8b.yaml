# An 8B dense model on one 80 GB GPU. The model is gated: accept its terms on the Hub, then run
# `hf auth login`.
name: llama-8b
model:
  source: meta-llama/Llama-3.1-8B-Instruct
data:
  train: {source: AI-MO/NuminaMath-TIR, skip_bad_rows: true}
  too_long: drop
lora:
  rank: 16
train:
  lr: 2e-4
  epochs: 1
  samples_per_step: 64
eval:
  sets: [gsm8k, math500]
  run_code: true
  max_new_tokens: 2048
  batch_size: 64
cluster:
  gpus_per_node: 1
  stages:
    prepare: {cpus: 4, memory_gb: 16, time: 1h}
    train: {cpus: 8, memory_gb: 64, time: 6h}
    merge: {cpus: 8, memory_gb: 16, time: 1h}
    generate: {cpus: 8, memory_gb: 64, time: 4h}
    grade: {cpus: 4, memory_gb: 16, time: 1h}
