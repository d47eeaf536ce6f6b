# For a laptop's CPU. Finds the box of a named shape.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
  max_pixels: 65536
data:
  train:
    - recipe: {name: shapes, task: grounding, max_objects: 3, count: 160, seed: 0}
  eval:
    - recipe: {name: shapes, task: grounding, max_objects: 3, count: 60, seed: 1}
tasks:
  grounding: {allow_absent: false}
rollout: {group_size: 8, max_new_tokens: 32}
train: {steps: 40, prompts_per_step: 8, learning_rate: 2e-4, schedule: linear, warmup_steps: 3}
