# A generated DeepSeek-V3 of a few megabytes in the real on-disk form. It runs every stage offline
# in about a minute, which checks a cluster. Its weights are random, so it solves nothing.
name: tiny-deepseek
model:
  source: builtin:tiny-deepseek
data:
  train: builtin:word-problems
lora:
  rank: 8
  alpha: 16
  targets: [gate_proj, up_proj, down_proj]
train:
  # From the cast, so that every stage feeds the next.
  frozen_weights: bf16
  lr: 1e-2
  max_steps: 10
  samples_per_step: 8
eval:
  sets:
    word-problems: builtin:word-problems
  limit: 8
  examples: 0
  max_new_tokens: 16
