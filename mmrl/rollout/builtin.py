"""The built-in rollout: one prefill for each group, then all completions decoded together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy
from mmrl.rollout.sampling import Groups, Sampled, Sampler, Sampling, finish
from mmrl_kernels.decode import DecodeCache
from mmrl_kernels.matmul import wide_matmul
from mmrl_kernels.shared_prompt import Layout, shared_prompt_attention


class BuiltinRollout(Sampler):
    def __init__(self, policy: Policy, batch_size: int, prefill_tokens: int) -> None:
        self._policy, self._batch_size, self._prefill_tokens = policy, batch_size, prefill_tokens

    @torch.no_grad()
    def generate(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Groups:
        together, size = max(1, self._batch_size // sampling.group_size), sampling.group_size
        rows = []
        with self._policy.sharding.whole(self._policy) as policy:
            for start in range(0, len(prompts), together):
                chances = sampling.chances(range(len(prompts))[start : start + together], policy.device)
                rows += self._decode(policy, prompts[start : start + together], sampling, chances)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _decode(
        self, policy: Policy, prompts: Sequence[EncodedPrompt], sampling: Sampling, chances: Tensor
    ) -> list[Sampled]:
        size = sampling.group_size
        head, ends = policy.head_weight().T, torch.tensor(policy.end_ids, device=policy.device)
        hidden, cache = self._prefill(policy, prompts)
        starts = ends.new_tensor([prompt.next_position for prompt in prompts])
        all_ids = ends.new_zeros(len(prompts) * size, sampling.max_new_tokens)
        all_logprobs = torch.zeros_like(all_ids, dtype=torch.float32)
        live = torch.arange(len(all_ids), device=policy.device)
        rows = live // size  # of the cache: completions share one for as long as they are the same
        for length in range(sampling.max_new_tokens):
            ids, logprobs = sampling.draw(wide_matmul(hidden, head), rows, policy.bans, length, chances[length, live])
            all_ids[live, length], all_logprobs[live, length] = ids, logprobs
            going = torch.isin(ids, ends, invert=True).nonzero().squeeze(1)
            if not len(going) or length + 1 == sampling.max_new_tokens:
                break
            branches, rows = (rows * len(policy.bans) + ids)[going].unique(return_inverse=True)
            parents, ids = branches // len(policy.bans), branches % len(policy.bans)
            if len(going) < len(live) or len(parents) > len(hidden):
                live, starts = live[going], starts[parents]
                cache.select(parents)
            hidden = policy.hidden_states(ids, starts[None] + length, [], cache.attend)
        return [finish(*row, policy.end_ids) for row in zip(all_ids.tolist(), all_logprobs.tolist(), strict=True)]

    def _prefill(self, policy: Policy, prompts: Sequence[EncodedPrompt]) -> tuple[Tensor, DecodeCache]:
        """Each prompt's last hidden state, and the prompts' keys and values."""
        last = []
        keys, values = defaultdict(list), defaultdict(list)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys[layer].append(key)
            values[layer].append(value)
            return shared_prompt_attention(query, key, value, layout, scale, policy.kernels.varlen)

        for batch in _within(self._prefill_tokens, prompts):
            layout = Layout.of([(len(prompt), []) for prompt in batch], policy.device)
            ids, positions = torch.cat([each.ids for each in batch]), torch.cat([each.positions for each in batch], 1)
            hidden = policy.hidden_states(ids, positions, [policy.features(prompt) for prompt in batch], attend)
            last.append(hidden[[end - 1 for end in accumulate(map(len, batch))]])
        layers = [(torch.cat(keys.pop(layer)), torch.cat(values.pop(layer))) for layer in sorted(keys)]
        return torch.cat(last), DecodeCache(layers, [len(prompt) for prompt in prompts], policy.kernels.decoding_matmul)


def _within(budget: int, prompts: Sequence[EncodedPrompt]) -> Iterator[list[EncodedPrompt]]:
    batch: list[EncodedPrompt] = []
    for prompt in prompts:
        if batch and sum(map(len, batch)) + len(prompt) > budget:
            yield batch
            batch = []
        batch.append(prompt)
    yield batch
