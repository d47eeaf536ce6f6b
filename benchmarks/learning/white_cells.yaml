# Finds the white cell in BCCD's photos. boxes.py trains it, and sets each recipe's `root`.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
  max_pixels: 262144  # in a smaller tile, the vision encoder's features hardly say where the cell is
data:
  train:
    - recipe: {name: white_cells, part: train}
  eval:
    - recipe: {name: white_cells, part: report}
tasks:
  grounding: {allow_absent: false, instruction: "", prompts: ["Where is {question}?"]}
rollout: {max_new_tokens: 24}
train: {prompts_per_step: 8, learning_rate: 4e-4, warmup_steps: 5}
stages:
  - name: places  # the model already links "top" and "left" to the image, but not digits
    algorithm: {name: sft}
    data: {train: [{recipe: {name: white_cells, part: train, reply: place}}]}
    train: {steps: 80, eval_every: 0}
  - name: places-and-boxes
    algorithm: {name: sft}
    data: {train: [{recipe: {name: white_cells, part: train, reply: place and box}}]}
    rollout: {max_new_tokens: 32}
    train: {steps: 150, eval_every: 0}
  - name: boxes
    algorithm: {name: sft}
    data: {train: [{recipe: {name: white_cells, part: train, reply: box}}]}
    train: {steps: 40}
  - name: rl
    algorithm: {name: explore}
    train: {steps: 45, learning_rate: 1.5e-4, schedule: linear}
