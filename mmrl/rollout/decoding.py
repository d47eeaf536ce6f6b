"""Decodes a batch of groups after their prompts have been read. Both loops draw the same tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy
from mmrl.rollout.sampling import Sampled, Sampling, finish
from mmrl_kernels.decode import DecodeCache
from mmrl_kernels.matmul import wide_matmul
from mmrl_kernels.replay import Replayer, Step

_LOOK_EVERY = 8  # tokens between two waits for the GPU
_LEAST_ROOM = 128  # tokens in a recorded cache


class Decoding:
    def __init__(
        self, policy: Policy, sampling: Sampling, numbers: range, prompts: Sequence[EncodedPrompt], cache: DecodeCache
    ) -> None:
        self._policy, self._sampling, self._cache = policy, sampling, cache
        self._head, self._ends = policy.head_weight().T, torch.tensor(policy.end_ids, device=policy.device)
        self._chances = sampling.chances(numbers, policy.device)
        self._starts = self._ends.new_tensor([prompt.next_position for prompt in prompts])  # for each row of the cache
        self._ids = self._ends.new_zeros(len(prompts) * sampling.group_size, sampling.max_new_tokens)
        self._logprobs = torch.zeros_like(self._ids, dtype=torch.float32)
        self._live = torch.arange(len(self._ids), device=policy.device)

    def forking(self, hidden: Tensor) -> list[Sampled]:
        """The least arithmetic: completions share a row for as long as they are the same, and leave when they end."""
        logits, rows, words = (
            wide_matmul(hidden, self._head),
            self._live // self._sampling.group_size,
            len(self._head.T),
        )
        for length in range(self._sampling.max_new_tokens):
            ids = self._draw(logits, rows, length)
            going = torch.isin(ids, self._ends, invert=True).nonzero().squeeze(1)
            if not len(going) or length + 1 == self._sampling.max_new_tokens:
                break
            branches, rows = (rows * words + ids)[going].unique(return_inverse=True)
            if len(going) < len(self._live) or len(branches) > len(logits):
                self._go_on_with(going, branches // words)
            logits = self._logits(branches % words, self._starts + length)
        return self._completions()

    def replaying(self, hidden: Tensor, replayer: Replayer) -> list[Sampled]:
        """The fewest launches: a row for each completion, and new shapes only when half have ended or room runs out."""
        rows, last = self._live // self._sampling.group_size, self._sampling.max_new_tokens - 1
        logits, ended = wide_matmul(hidden, self._head)[rows], torch.zeros_like(rows, dtype=torch.bool)
        self._go_on_with(self._live, rows)
        step: Step | None = None
        for length in range(last + 1):
            ids = self._draw(logits, None, length)
            ended |= (ids[:, None] == self._ends).any(1)
            if length == last:
                break
            if length % _LOOK_EVERY == 0 and 2 * len(going := (~ended).nonzero().squeeze(1)) <= len(ended):
                if not len(going):
                    break
                self._go_on_with(going, going)
                ids, ended, step = ids[going], ended[going], None
            if self._cache.hold_place(length, room=min(last, max(_LEAST_ROOM, 2 * length))) or step is None:
                step = replayer.record(self._logits, ids, self._starts + length)
            logits = step(ids, self._starts + length)
        return self._completions()

    def _draw(self, logits: Tensor, rows: Tensor | None, length: int) -> Tensor:
        ids, logprobs = self._sampling.draw(logits, rows, self._policy.bans, length, self._chances[length, self._live])
        self._ids[self._live, length], self._logprobs[self._live, length] = ids, logprobs
        return ids

    def _go_on_with(self, completions: Tensor, rows: Tensor) -> None:
        self._live, self._starts = self._live[completions], self._starts[rows]
        self._cache.select(rows)

    def _logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        return wide_matmul(self._policy.hidden_states(ids, positions[None], [], self._cache.attend), self._head)

    def _completions(self) -> list[Sampled]:
        rows = zip(self._ids.tolist(), self._logprobs.tolist(), strict=True)
        return [finish(*row, self._policy.end_ids) for row in rows]
