"""The built-in rollout: one prefill for each group, then all completions decoded together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy
from mmrl.reporting.console import notice
from mmrl.rollout.decoding import Decoding
from mmrl.rollout.sampling import Groups, Sampler, Sampling
from mmrl_kernels.decode import DecodeCache
from mmrl_kernels.replay import Replayer
from mmrl_kernels.shared_prompt import Layout, shared_prompt_attention

_WORTH_RECORDING = 8  # tokens


class BuiltinRollout(Sampler):
    def __init__(self, policy: Policy, batch_size: int, prefill_tokens: int, replay: bool | None = None) -> None:
        """`replay` picks the decoding loop with fixed shapes, which by default a GPU uses for longer completions."""
        self._policy, self._batch_size, self._prefill_tokens, self._replay = policy, batch_size, prefill_tokens, replay
        self._replayer = Replayer(lambda reason: notice(f"Warning: {reason}"))

    @torch.no_grad()
    def generate(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Groups:
        together, size = max(1, self._batch_size // sampling.group_size), sampling.group_size
        pays = self._policy.device.type == "cuda" and sampling.max_new_tokens >= _WORTH_RECORDING
        rows = []
        with self._policy.sharding.whole(self._policy) as policy:
            for start in range(0, len(prompts), together):
                batch = prompts[start : start + together]
                hidden, cache = self._prefill(policy, batch)
                decoding = Decoding(policy, sampling, range(start, start + len(batch)), batch, cache)
                replay = pays if self._replay is None else self._replay
                with torch.inference_mode():
                    rows += decoding.replaying(hidden, self._replayer) if replay else decoding.forking(hidden)
                self._replayer.forget()
                del cache, decoding  # before the next batch's
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _prefill(self, policy: Policy, prompts: Sequence[EncodedPrompt]) -> tuple[Tensor, DecodeCache]:
        """Each prompt's last hidden state, and the prompts' keys and values."""
        last, keys, values = [], defaultdict(list), defaultdict(list)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys[layer].append(key)
            values[layer].append(value)
            return shared_prompt_attention(query, key, value, layout, scale, policy.kernels.varlen)

        for batch in _within(self._prefill_tokens, prompts):
            layout = Layout.of([(len(prompt), []) for prompt in batch], policy.device)
            ids, positions = torch.cat([each.ids for each in batch]), torch.cat([each.positions for each in batch], 1)
            ends = torch.tensor([end - 1 for end in accumulate(map(len, batch))])
            last.append(policy.hidden_states(ids, positions, list(map(policy.features, batch)), attend, read=ends))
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
