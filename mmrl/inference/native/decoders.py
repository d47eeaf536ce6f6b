"""Two ways to decode the running rows, which sample the same tokens: one for a CPU, and one for a GPU."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from mmrl.inference.native.model import DecodeModel, StepMixer
from mmrl.inference.native.rows import Row
from mmrl.inference.sampling import Sampling, uniform_dtype
from mmrl.models.policy import Policy
from mmrl_kernels.decode import TorchDecodeAttention
from mmrl_kernels.graphs import GraphRunner
from mmrl_kernels.paged_cache import PagedCache
from mmrl_kernels.sampling import Distribution
from mmrl_kernels.softmax import BANNED_EARLY
from mmrl_kernels.state_cache import TorchDecodeRecurrence
from mmrl_kernels.transfer import upload

if TYPE_CHECKING:
    from mmrl_kernels.triton_decode import TritonDecodeAttention
    from mmrl_kernels.triton_recurrence import TritonDecodeRecurrence

BURST = 8  # tokens between two waits for the GPU


class NextTokens(NamedTuple):
    """The next few tokens of each row. Whatever follows an end token is to be dropped."""

    ids: list[list[int]]
    logprobs: list[list[float]]


@dataclass(frozen=True)
class TokenSampler:
    """Samples rows' next tokens from their hidden states."""

    policy: Policy
    model: DecodeModel
    settings: Sampling

    def uniforms(self, rows: Sequence[Row], steps: int) -> Tensor:
        """Returns `[steps, rows]`. A row that reaches its limit sooner gets zeros from there."""
        numbers = [(row.uniforms[len(row.ids) : len(row.ids) + steps] + [0.0] * steps)[:steps] for row in rows]
        by_row = torch.tensor(numbers, dtype=uniform_dtype(self.policy.device))
        return upload(by_row.T.contiguous(), self.policy.device)

    def too_short(self, rows: Sequence[Row], steps: int) -> Tensor:
        """Returns `[steps, rows]`, with 1 where a row may not end yet."""
        lengths = torch.tensor([len(row.ids) for row in rows]) + torch.arange(steps)[:, None]
        return upload((lengths < self.settings.min_new_tokens).to(torch.int8), self.policy.device)

    def is_last(self, rows: Sequence[Row], steps: int) -> Tensor:
        """Returns `[steps, rows]`, true where a row samples the last token that its limit allows."""
        lengths = torch.tensor([len(row.ids) for row in rows]) + torch.arange(1, steps + 1)[:, None]
        return upload(lengths == self.settings.max_new_tokens, self.policy.device)

    def sample(
        self, hidden: Tensor, too_short: Tensor, uniforms: Tensor, sources: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        distribution = Distribution(self.model.logits(hidden), too_short, self.policy.bans, self.settings.temperature)
        return self.policy.kernels.sample(distribution, uniforms, sources)

    def sample_shared(self, hidden: Tensor, groups: Sequence[Sequence[Row]]) -> NextTokens:
        """Samples one token for every row of each group, from that group's hidden state. A group may be empty."""
        rows = [row for group in groups for row in group]
        sources = torch.tensor([number for number, group in enumerate(groups) for _ in group])
        too_short = self.too_short([(group or rows)[0] for group in groups], steps=1)[0]
        uniforms = self.uniforms(rows, steps=1)[0]
        ids, logprobs = self.sample(hidden, too_short, uniforms, upload(sources, self.policy.device))
        return NextTokens(ids[:, None].tolist(), logprobs[:, None].tolist())


class Decoder(Protocol):
    def start(self, model: DecodeModel) -> None:
        """Is called before each rollout."""

    def decode(self, rows: Sequence[Row], sampler: TokenSampler) -> NextTokens:
        """Has the model read each row's last token, and samples one or more. The rows of one prompt are adjacent."""


class SharingDecoder:
    """Does the least arithmetic: rows that are the same so far go through the model once."""

    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache
        self._mixer = StepMixer(TorchDecodeAttention(cache), TorchDecodeRecurrence(cache.states))

    def start(self, model: DecodeModel) -> None:
        pass

    def decode(self, rows: Sequence[Row], sampler: TokenSampler) -> NextTokens:
        by_tokens: dict[Hashable, list[Row]] = {}
        for row in rows:
            by_tokens.setdefault((row.history, row.ids[-1]), []).append(row)
        groups = list(by_tokens.values())
        representatives = [group[0] for group in groups]
        device = self._cache.device
        self._cache.reserve([row.own for row in rows], [1] * len(rows))
        state_slots = self._cache.states.prepare_to_write([[row.own for row in group] for group in groups])
        with torch.inference_mode():
            self._mixer.attention.load(representatives)
            self._mixer.recurrence.load(state_slots)
            ids = torch.tensor([row.ids[-1] for row in representatives], device=device)
            positions = torch.tensor([row.position for row in representatives], device=device)
            hidden = sampler.model.hidden_states(ids, positions, self._mixer)
            self._copy_to_others(groups)
            next_tokens = sampler.sample_shared(hidden, groups)
        for group in groups:
            history = object()
            for row in group:
                row.history = history
        places = {row: place for place, row in enumerate(row for group in groups for row in group)}
        return NextTokens(
            [next_tokens.ids[places[row]] for row in rows], [next_tokens.logprobs[places[row]] for row in rows]
        )

    def _copy_to_others(self, groups: Sequence[Sequence[Row]]) -> None:
        """Gives every row its own copy of the new keys and values, since it may go its own way at the next token."""
        sources = []
        targets = []
        for first, *others in groups:
            sources += [first.own.slot(first.own.length)] * len(others)
            targets += [row.own.slot(row.own.length) for row in others]
        if targets:
            device = self._cache.device
            self._cache.copy(torch.tensor(sources, device=device), torch.tensor(targets, device=device))


@dataclass(frozen=True)
class _GraphInputs:
    ids: Tensor
    positions: Tensor
    attention: "TritonDecodeAttention"
    recurrence: "TritonDecodeRecurrence"


class GraphDecoder:
    """Launches the fewest kernels: it pads the rows to one of a few sizes, and replays that size's CUDA graph."""

    def __init__(self, cache: PagedCache, graphs: GraphRunner) -> None:
        self._cache = cache
        self._graphs = graphs
        self._inputs: dict[int, _GraphInputs] = {}
        self._weight_addresses: list[int] = []

    def start(self, model: DecodeModel) -> None:
        addresses = model.addresses()
        if addresses != self._weight_addresses:  # ZeRO-3 gathers the weights anew for each rollout
            self._graphs.forget()
            self._weight_addresses = addresses

    def decode(self, rows: Sequence[Row], sampler: TokenSampler) -> NextTokens:
        count = len(rows)
        steps = min(BURST, sampler.settings.max_new_tokens - min(len(row.ids) for row in rows))
        self._cache.reserve([row.own for row in rows], [steps] * count)
        size = padded_size(count)
        inputs = self._inputs_of_size(size)
        inputs.attention.load(rows)
        state_slots = self._cache.states.prepare_to_write([[row.own] for row in rows])
        padding = [0] * (size - count)
        inputs.ids.copy_(upload(torch.tensor([row.ids[-1] for row in rows] + padding), self._cache.device))
        inputs.positions.copy_(upload(torch.tensor([row.position for row in rows] + padding), self._cache.device))
        uniforms = sampler.uniforms(rows, steps)
        too_short = sampler.too_short(rows, steps)

        def forward() -> Tensor:
            return sampler.model.hidden_states(
                inputs.ids, inputs.positions, StepMixer(inputs.attention, inputs.recurrence)
            )

        # Recording runs the model once. Writing the same keys twice is harmless, but a state must not move on.
        inputs.recurrence.load([])
        self._graphs.prepare(size, forward)
        inputs.recurrence.load(state_slots)
        is_last = sampler.is_last(rows, steps)
        new_ids = []
        new_logprobs = []
        for step in range(steps):
            hidden = self._graphs.run(size, forward)
            ids, logprobs = sampler.sample(hidden[:count], too_short[step], uniforms[step])
            new_ids.append(ids)
            new_logprobs.append(logprobs)
            inputs.ids[:count] = ids
            inputs.positions.add_(1)
            inputs.attention.advance()
            if state_slots:
                inputs.recurrence.stop(is_last[step] | (sampler.policy.bans[ids] == BANNED_EARLY))  # an end token
        return NextTokens(torch.stack(new_ids, dim=1).tolist(), torch.stack(new_logprobs, dim=1).tolist())

    def _inputs_of_size(self, size: int) -> _GraphInputs:
        from mmrl_kernels.triton_decode import TritonDecodeAttention  # Triton is not installed everywhere
        from mmrl_kernels.triton_recurrence import TritonDecodeRecurrence

        if size not in self._inputs:
            ids = torch.zeros(size, dtype=torch.long, device=self._cache.device)
            attention = TritonDecodeAttention(self._cache, size)
            recurrence = TritonDecodeRecurrence(self._cache.states, size)
            self._inputs[size] = _GraphInputs(ids, torch.zeros_like(ids), attention, recurrence)
        return self._inputs[size]


def padded_size(rows: int) -> int:
    """Rounds up to 8, 16, 32 or a multiple of 64. A matmul of so few rows takes the time of reading its weights."""
    if rows <= 32:
        return max(8, 1 << (rows - 1).bit_length())
    return -(-rows // 64) * 64
