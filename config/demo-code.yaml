# A 135M model learns to solve word problems with large numbers by writing Python. One adapter is
# trained, and scored twice: with its code run in a sandbox, and left to make the output up.
name: demo-code
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:code-problems
  validation: builtin:code-problems
lora:
  rank: 16
train:
  lr: 1e-3
  max_steps: 40
  samples_per_step: 4
  validate_every_steps: 40
eval:
  sets:
    code-problems: builtin:code-problems
  limit: 60
  examples: 0
  max_new_tokens: 128
  batch_size: 60
sweep:
  variants:
    with-sandbox: {eval.run_code: true}
    without: {eval.run_code: false}
