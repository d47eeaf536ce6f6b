# For a laptop's CPU. Finds the box of one shape that stands on a 2 x 2 grid.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
  max_pixels: 262144  # in a smaller tile, this model takes far longer to start looking
data:
  train:
    - recipe: {name: shapes, task: grounding, max_objects: 1, grid: 2, count: 48, seed: 0}
  eval:
    - recipe: {name: shapes, task: grounding, max_objects: 1, grid: 2, count: 48, seed: 1}
tasks:
  grounding: {allow_absent: false, instruction: ""}
rollout: {group_size: 12, max_new_tokens: 24}
stages:
  - name: shown  # this model cannot write a box until it has been shown some
    algorithm: {name: sft}
    train: {steps: 40, prompts_per_step: 8, learning_rate: 8e-4, warmup_steps: 3}
  - name: rl
    algorithm: {scale: mean}
    train: {steps: 40, prompts_per_step: 8, learning_rate: 4e-4, schedule: linear, warmup_steps: 5}
