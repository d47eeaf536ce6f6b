# Teaches SmolVLM-256M to count one to five shapes, on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
  max_pixels: 65536
data:
  train:
    - recipe: {name: shapes, count: 160, seed: 0}
  eval:
    - recipe: {name: shapes, count: 130, seed: 1}
rollout: {group_size: 16, max_new_tokens: 4}
train: {steps: 50, prompts_per_step: 8, learning_rate: 2e-4, schedule: linear, warmup_steps: 3, eval_every: 25}
