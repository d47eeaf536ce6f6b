# For a laptop's CPU. Finds the box of one shape that stands on a 3 x 3 grid.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
  max_pixels: 65536
data:
  train:
    - recipe: {name: shapes, task: grounding, max_objects: 1, grid: 3, count: 90, seed: 0}
  eval:
    - recipe: {name: shapes, task: grounding, max_objects: 1, grid: 3, count: 100, seed: 1}
tasks:
  grounding: {allow_absent: false, instruction: ""}
rollout: {group_size: 16, max_new_tokens: 24}
stages:
  - name: form  # this model cannot write a box until it has been shown some
    algorithm: {name: sft}
    train: {steps: 24, prompts_per_step: 8, learning_rate: 1e-3, warmup_steps: 3}
  - name: place  # the loss stays level for some 60 steps before the model starts to look
    algorithm: {name: sft}
    train: {steps: 72, prompts_per_step: 8, learning_rate: 7e-4, warmup_steps: 8}
  - name: rl
    algorithm: {scale: mean}
    train: {steps: 48, prompts_per_step: 8, learning_rate: 4e-4, schedule: linear, warmup_steps: 5}
