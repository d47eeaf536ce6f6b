"""Estimates a run's memory on each GPU, from the model's shape alone."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from mmrl.config.schema import Config
from mmrl.models.family import Family
from mmrl.models.trainable import choose_trainable

_LOSS_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class Estimate:
    """In bytes. The rollout's memory is free again when training starts."""

    weights: float
    optimizer: float  # with gradients and fp32 masters
    training_pass: float
    rollout: float

    @property
    def peak(self) -> float:
        return self.weights + self.optimizer + max(self.training_pass, self.rollout)


def estimate_memory(
    config: Config, family: Family, gpus: int, stage: int, prompt_tokens: int, backend: str
) -> Estimate:
    width = 4 if config.model.dtype == "float32" else 2
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(family.architecture))
        decoder = family.language_model(model)
        choose_trainable(model, decoder, config.model, seed=0)
    total = sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    language = sum(each.numel() for each in {*decoder.parameters(), *model.get_output_embeddings().parameters()})
    whole = 0 if config.model.train_vision else total - language  # a frozen tower is never sharded
    reference = trained if config.algorithm.kl_coef and not config.model.lora else 0
    weights = width * (whole + (total - whole + reference) / (gpus if stage == 3 else 1))
    state = 0 if config.distributed.offload_optimizer else (12 if width == 2 or stage else 8) / (gpus if stage else 1)
    gradient = 4 / gpus * (not config.distributed.offload_optimizer) if stage >= 2 else 4
    text = family.architecture.get_text_config()
    rollout = {
        "builtin": _cache(text, config, gpus, prompt_tokens) * width + width * (total - whole) * (stage == 3),
        "vllm": total * width / config.rollout.vllm.tensor_parallel,
        "server": 0,
    }[backend]
    return Estimate(weights, trained * (state + gradient), _training_pass(text, config, prompt_tokens, width), rollout)


def _training_pass(text: Any, config: Config, prompt_tokens: int, width: int) -> float:
    hidden, vocabulary = text.hidden_size, text.vocab_size
    tokens = max(config.train.micro_batch_tokens, prompt_tokens + config.rollout.max_new_tokens)
    # What a layer keeps for the backward pass: its two norms in fp32, attention's inputs and output, and the MLP's.
    layer = tokens * (2 * 4 * hidden + width * (6 * hidden + 4 * text.intermediate_size))
    layers = text.num_hidden_layers
    kept = layers * tokens * hidden * width + layer if config.train.gradient_checkpointing else layers * layer
    logits = min(tokens, _LOSS_CHUNK_TOKENS) * vocabulary * (4 + width)
    return float(kept + logits + (0 if config.model.lora else vocabulary * hidden * (4 + width)))


def _cache(text: Any, config: Config, gpus: int, prompt_tokens: int) -> float:
    size, heads = config.rollout.group_size, text.num_attention_heads
    prompts = min(-(-config.train.prompts_per_step // gpus), max(1, config.rollout.batch_size // size))
    keys = getattr(text, "num_key_value_heads", heads) * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    return float(2 * text.num_hidden_layers * keys * prompts * (prompt_tokens + size * config.rollout.max_new_tokens))
