"""Chooses tokens. Only the settings here apply; a checkpoint's generation defaults never do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mmrl.models.family import EncodedPrompt


@dataclass(frozen=True)
class Sampled:
    """One completion, as the tokens that were drawn."""

    ids: tuple[int, ...]  # with the end token, if one was drawn
    logprobs: tuple[float, ...]  # under the sampler
    trained: tuple[bool, ...]  # false for tokens that the policy did not write
    truncated: bool
    origin: Literal["fresh", "replayed", "given"] = "fresh"  # a given completion's log-probs mean nothing


@dataclass(frozen=True)
class Sampling:
    group_size: int
    max_new_tokens: int
    min_new_tokens: int
    temperature: float  # 0 is greedy
    seeds: Sequence[int]  # one for each prompt, so that its draws do not depend on its batch or its rank

    def uniforms(self, prompt: int) -> Tensor:
        """Returns the numbers from 0 to 1 that decide a prompt's tokens, as `[tokens, completions]` on the host."""
        generator = torch.Generator().manual_seed(self.seeds[prompt])
        return torch.rand((self.max_new_tokens, self.group_size), generator=generator, dtype=torch.float64)


def uniform_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


Groups = list[list[Sampled]]


class Sampler(ABC):
    """All ranks call each method together, also those with no prompts."""

    name = "built-in"
    foreign = False  # whether it runs its own copy of the weights, on its own kernels

    @abstractmethod
    def generate(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Groups: ...

    def start(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Callable[[], Groups]:
        """Takes the weights as they are now, and gives a function that waits for the completions."""
        groups = self.generate(prompts, sampling)
        return lambda: groups

    def rest(self) -> None:  # noqa: B027
        """Frees the device for training, until the next rollout."""


def finish(ids: Sequence[int], logprobs: Sequence[float], end_ids: Container[int]) -> Sampled:
    """Keeps the tokens up to and including the first end token."""
    length = next((number + 1 for number, token in enumerate(ids) if token in end_ids), len(ids))
    if any(map(math.isnan, logprobs[:length])):
        raise FloatingPointError("the model's logits are not finite; lower train.learning_rate")
    return Sampled(tuple(ids[:length]), tuple(logprobs[:length]), (True,) * length, ids[length - 1] not in end_ids)
