# Kimi K2 Thinking, of a trillion parameters, trained on one node of 8 H200 with its experts in
# int4. Planned: this has not been run on the published weights.
# The merged model and the base's cast are bf16, 2.1 TB each, so the store needs 5.1 TB. Scoring
# them takes a node with 8 GPUs of 288 GB, and either cluster.runtime or `vllm` on the PATH of the
# generation jobs. Without such a node, stop at `snaketune run merge`.
name: kimi-k2
model:
  source: moonshotai/Kimi-K2-Thinking
  # Its tokenizer comes as code.
  trust_remote_code: true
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
  epochs: 1
  samples_per_step: 320
  max_length: 2048
  checkpoint_every_steps: 25
eval:
  sets: [gsm8k, math500]
  backend: server
  server:
    extra_args: [--max-model-len, "16384", --gpu-memory-utilization, "0.96"]
  temperature: 1.0
  run_code: true
  max_new_tokens: 8192
  batch_size: 64
cluster:
  nodes: 1
  gpus_per_node: 8
  stages:
    prepare: {cpus: 8, memory_gb: 16, time: 2h}
    cast: {jobs: 8, cpus: 16, memory_gb: 32, time: 4h}
    train: {cpus: 64, memory_gb: 512, time: 6h}
    merge: {jobs: 8, cpus: 16, memory_gb: 32, time: 4h}
    generate: {cpus: 64, memory_gb: 1024, time: 8h}
    grade: {cpus: 8, memory_gb: 16, time: 1h}
