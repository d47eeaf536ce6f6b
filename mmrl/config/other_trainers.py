"""What to write in place of the keys that TRL, verl and EasyR1 use."""


def _meaning(ours: str, *theirs: str) -> dict[str, str]:
    return dict.fromkeys(theirs, f"did you mean '{ours}'?")


_BATCH_SIZE = (
    "set 'train.prompts_per_step' for the size of a step, and 'train.micro_batch_tokens' for the memory that it takes"
)

TOP_LEVEL_KEYS = {
    **_meaning("model.name", "model_name_or_path", "model_name", "model_path"),
    **_meaning("model.lora", "use_peft", "peft_config"),
    **_meaning("model.lora.rank", "lora_r", "lora_rank"),
    **_meaning("model.lora.alpha", "lora_alpha"),
    **_meaning("model.lora.targets", "lora_target_modules"),
    **_meaning("model.dtype", "bf16", "torch_dtype"),
    **_meaning("model.quantize", "load_in_4bit", "quantization_config"),
    **_meaning("data.train", "dataset_name", "dataset", "train_dataset", "data_file_paths"),
    **_meaning("data.eval", "eval_dataset"),
    **_meaning("data.max_prompt_tokens", "max_prompt_length"),
    **_meaning("rollout.group_size", "num_generations"),
    **_meaning("rollout.max_new_tokens", "max_completion_length"),
    **_meaning("rollout.backend", "use_vllm", "vllm_mode"),
    **_meaning("rollout.vllm.gpu_memory", "vllm_gpu_memory_utilization"),
    **_meaning("algorithm.name", "loss_type"),
    **_meaning("algorithm.kl_coef", "beta"),
    **_meaning("algorithm.clip_low", "epsilon"),
    **_meaning("algorithm.clip_high", "epsilon_high"),
    **_meaning("algorithm.scale", "scale_rewards"),
    **_meaning("algorithm.updates_per_rollout", "num_iterations"),
    **_meaning("algorithm.minibatches", "steps_per_generation"),
    **_meaning("algorithm.mask_truncated", "mask_truncated_completions"),
    **_meaning("train.steps", "max_steps"),
    **_meaning("train.epochs", "num_train_epochs"),
    **_meaning("train.learning_rate", "lr"),
    **_meaning("train.schedule", "lr_scheduler_type"),
    **_meaning("train.warmup_steps", "warmup_ratio"),
    **_meaning("train.optimizer", "optim"),
    **_meaning("train.eval_every", "eval_steps", "eval_strategy"),
    **_meaning("train.save_every", "save_steps", "save_strategy"),
    **_meaning("train.keep_last", "save_total_limit"),
    **_meaning("output", "output_dir", "run_name"),
    **dict.fromkeys(["per_device_train_batch_size", "gradient_accumulation_steps"], _BATCH_SIZE),
    **dict.fromkeys(["report_to", "logger", "loggers", "wandb", "tensorboard"], "set it under 'logging'"),
    **dict.fromkeys(
        ["reward_funcs", "reward_weights", "reward_model", "custom_reward_function", "reward"],
        "a source's 'task' is its verifier, and further rewards go under 'tasks.NAME.rewards'",
    ),
    **dict.fromkeys(
        ["actor_rollout_ref", "worker"],
        "its settings go under 'model', 'rollout', 'algorithm' and 'train', as docs/migrating.md lists them",
    ),
    "trainer": "its settings go under 'train', 'logging' and 'output', as docs/migrating.md lists them",
    "critic": "mmrl has no critic, so remove it",
    "logging_steps": "every step is logged, so remove it",
    "freeze_vision_modules": "set 'model.train_vision', which has the opposite meaning",
    "resume_from_checkpoint": "remove it, since a run resumes whenever its 'output' has a checkpoint",
}

DATA_KEYS = {
    **_meaning("train", "train_files"),
    **_meaning("eval", "val_files"),
    **_meaning("max_prompt_tokens", "max_prompt_length"),
    **_meaning("rollout.max_new_tokens", "max_response_length"),
    **_meaning("train.prompts_per_step", "train_batch_size", "rollout_batch_size"),
    **_meaning("model.max_pixels", "max_pixels"),
    **_meaning("model.min_pixels", "min_pixels"),
}
