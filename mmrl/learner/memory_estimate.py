"""Estimates a run's memory on each GPU, from the model's shape alone."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from mmrl.config.schema import Config
from mmrl.inference.native.sampler import KEPT_CACHE_BYTES
from mmrl.inference.native.scheduler import most_prompts
from mmrl.models.decoder import attention_shape
from mmrl.models.family import Family
from mmrl.models.trainable import choose_trainable

_LOSS_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class Estimate:
    """In bytes. The rollout's memory is free again when training starts, but for a small KV cache."""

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
    cache = _cache(text, config, gpus, prompt_tokens) * width
    training_pass = _training_pass(text, config, prompt_tokens, width)
    if backend == "builtin":
        training_pass += min(cache, KEPT_CACHE_BYTES)
    rollout = {
        "builtin": cache + width * (total - whole) * (stage == 3),
        "vllm": total * width / config.rollout.vllm.tensor_parallel,
        "server": 0,
    }[backend]
    return Estimate(weights, trained * (state + gradient), training_pass, rollout)


def _training_pass(text: Any, config: Config, prompt_tokens: int, width: int) -> float:
    hidden, vocabulary = text.hidden_size, text.vocab_size
    tokens = max(config.train.micro_batch_tokens, prompt_tokens + config.rollout.max_new_tokens)
    # What a layer keeps for the backward pass: each norm's input and output, the queries, the attention's output, and
    # the MLP's gate, up and product. The keys and values, with a prompt's copied for each completion, count as two.
    layer = tokens * width * (8 * hidden + 3 * text.intermediate_size)
    layers = text.num_hidden_layers
    kept = layers * tokens * hidden * width + layer if config.train.gradient_checkpointing else layers * layer
    logits = min(tokens, _LOSS_CHUNK_TOKENS) * vocabulary * (4 + width)
    return float(kept + logits + (0 if config.model.lora else vocabulary * hidden * (4 + width)))


def _cache(text: Any, config: Config, gpus: int, prompt_tokens: int) -> float:
    """Counts the values in the KV cache if every completion runs to its limit."""
    group_size = config.rollout.group_size
    own_prompts = -(-config.train.prompts_per_step // gpus)
    prompts = min(own_prompts, most_prompts(config.rollout.batch_size, group_size))
    rows = min(own_prompts * group_size, max(config.rollout.batch_size, group_size))
    shape = attention_shape(text)
    per_token = 2 * text.num_hidden_layers * shape.key_heads * shape.head_size
    return float(per_token * (prompts * prompt_tokens + rows * config.rollout.max_new_tokens))
