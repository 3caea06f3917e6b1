# The fine-tune of deepseek-r1.yaml on one node of 8 H200. The frozen weights stay in fp8, so there
# is no cast. One rank's share has been timed with random weights; the whole has never run. It needs
# 1.6 TB in the store, and either cluster.runtime or `vllm` on the PATH of the generation jobs.
name: deepseek-r1-one-node
model:
  source: deepseek-ai/DeepSeek-R1
data:
  train: {source: AI-MO/NuminaMath-TIR, skip_bad_rows: true}
  too_long: drop
lora:
  rank: 8
  alpha: 16
  targets: [gate_proj, up_proj, down_proj]
train:
  parallel: {experts: 8}
  lr: 1e-4
  warmup_steps: 8
  final_lr_fraction: 0.1
  betas: [0.9, 0.95]
  weight_decay: 0.1
  max_grad_norm: 1.0
  epochs: 1
  samples_per_step: 320
  max_length: 2048
  checkpoint_every_steps: 25
merge:
  # Scored against the fp8 original, each on one node.
  dtype: fp8
eval:
  sets:
    gsm8k:
    math500:
    numinamath-tir: {source: numinamath-tir, skip_bad_rows: true}
  backend: server
  temperature: 0.6
  top_p: 0.95
  run_code: true
  max_new_tokens: 8192
  batch_size: 128
cluster:
  nodes: 1
  gpus_per_node: 8
  stages:
    prepare: {cpus: 8, memory_gb: 16, time: 1h}
    train: {cpus: 64, memory_gb: 512, time: 4h}
    merge: {jobs: 8, cpus: 16, memory_gb: 32, time: 4h}
    generate: {cpus: 64, memory_gb: 1024, time: 6h}
    grade: {cpus: 8, memory_gb: 16, time: 1h}
