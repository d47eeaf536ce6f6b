"""Decides whether DeepSpeed is used, and with which settings."""

import json
from typing import Any

from mmrl.config.schema import Config
from mmrl.core.errors import UserError, is_installed, located
from mmrl.data.files import read_text

_OURS = {
    "optimizer": "mmrl uses AdamW, with train.learning_rate and train.weight_decay",
    "scheduler": "set train.schedule",
    "gradient_clipping": "set train.max_grad_norm",
    "train_batch_size": "set train.prompts_per_step",
    "train_micro_batch_size_per_gpu": "set train.micro_batch_tokens",
    "gradient_accumulation_steps": "a step is split to fit train.micro_batch_tokens by itself",
}


def zero_stage(config: Config, processes: int, shares_prompts: bool) -> int:
    """0 is plain data parallelism, without DeepSpeed."""
    wish, installed = config.distributed, is_installed("deepspeed")
    stage = _users_settings(config).get("zero_optimization", {}).get("stage", wish.zero)
    if wish.zero != "auto" and stage != wish.zero:
        raise UserError(f"distributed.zero is {wish.zero}, but {wish.deepspeed} has stage {stage}; give only one")
    if stage == "auto":
        worth_it = processes > 1 and not config.model.lora and installed and shares_prompts
        stage = 2 if worth_it or wish.offload_optimizer or wish.deepspeed else 0
    if stage not in (1, 2, 3) and (wish.offload_optimizer or wish.deepspeed):
        raise UserError(f"distributed: `offload_optimizer` and `deepspeed` need ZeRO stage 1, 2 or 3, not {stage!r}")
    if stage and not shares_prompts:
        raise UserError(
            "distributed: ZeRO serves mmrl's own model families only; for this model set distributed.zero=0"
        )
    return int(stage)


def deepspeed_settings(config: Config, stage: int, bfloat16: bool) -> dict[str, Any]:
    given = _users_settings(config)
    if given.pop("bf16", {}).get("enabled", bfloat16) != bfloat16 or given.pop("fp16", {}).get("enabled"):
        raise UserError(f'{config.distributed.deepspeed}: model.dtype sets the precision; make bf16 and fp16 "auto"')
    zero = {"stage": stage, "reduce_bucket_size": 1 << 26, "allgather_bucket_size": 1 << 26}
    offload = {"offload_optimizer": {"device": "cpu"}} if config.distributed.offload_optimizer else {}
    return {
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        **given,
        "zero_optimization": zero | offload | given.get("zero_optimization", {}),
        "bf16": {"enabled": bfloat16, "check_grad_overflow": True},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.train.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU too, and needs no compiler
    }


def _users_settings(config: Config) -> dict[str, Any]:
    """Without the "auto" values of files written for transformers' Trainer."""
    if (path := config.distributed.deepspeed) is None:
        return {}
    with located("distributed.deepspeed"):
        try:
            given = json.loads(read_text(path), object_pairs_hook=_without_auto)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: {error.msg}; it should be a DeepSpeed JSON file") from None
        sections = "zero_optimization", "bf16", "fp16"
        if not isinstance(given, dict) or not all(isinstance(given.get(key, {}), dict) for key in sections):
            raise UserError(f'{path} should hold an object, such as {{"zero_optimization": {{"stage": 2}}}}')
        for key, advice in _OURS.items():
            if _sets_something(given.pop(key, None)):
                raise UserError(f"{path}: remove `{key}`; {advice}")
    return given


def _sets_something(value: Any) -> bool:
    if isinstance(value, dict):  # an optimiser or a schedule
        return bool(value.get("params")) or value.get("type", "AdamW") != "AdamW"
    return value is not None


def _without_auto(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in pairs if value != "auto"}
