# What runs when no config is given: a 135M model learns five kinds of word problem.
# The test problems have the same five templates, with numbers that training never saw.
name: demo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:word-problems
  validation: builtin:word-problems
lora:
  rank: 16
train:
  lr: 1e-3
  max_steps: 25
  samples_per_step: 4
  validate_every_steps: 25
eval:
  sets:
    word-problems: builtin:word-problems
  limit: 100
  examples: 0
  max_new_tokens: 192
  batch_size: 100
