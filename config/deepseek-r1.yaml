# DeepSeek-R1 on NuminaMath-TIR, with the hyperparameters and the layout of AWS's
# ColossalAI recipe. Planned, never run: it needs 15 nodes of 8 H200, 2.8 TB in the store, and
# either cluster.runtime or `vllm` on the PATH of the generation jobs.
name: deepseek-r1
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
  engine: colossalai
  parallel: {pipeline: 3, experts: 8, zero: 1}
  lr: 1e-4
  warmup_steps: 8
  final_lr_fraction: 0.1
  betas: [0.9, 0.95]
  weight_decay: 0.1
  max_grad_norm: 1.0
  epochs: 1
  samples_per_step: 320
  max_length: 2048
  tokens_per_pass: 2048
  activation_checkpointing: true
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
  nodes: 15
  gpus_per_node: 8
  stages:
    cast: {jobs: 8, cpus: 16, memory_gb: 32, time: 2h}
    prepare: {cpus: 8, memory_gb: 16, time: 1h}
    train: {cpus: 64, memory_gb: 1024, time: 6h}
    merge: {jobs: 8, cpus: 16, memory_gb: 32, time: 4h}
    generate: {cpus: 64, memory_gb: 1024, time: 6h}
    grade: {cpus: 8, memory_gb: 16, time: 1h}
