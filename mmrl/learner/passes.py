"""Forward and backward over micro-batches: with shared prompts, or one completion at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmrl.algorithms.losses import PolicyLoss
from mmrl.learner.packing import LossRows, Piece
from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy
from mmrl_kernels.fused_head import HeadOutput, TokenLoss, fused_logprobs, fused_loss
from mmrl_kernels.reference import logprobs_and_entropy
from mmrl_kernels.shared_prompt import Layout, shared_prompt_attention
from mmrl_kernels.softmax import Tokens


@dataclass(frozen=True)
class MicroBatch:
    pieces: Sequence[Piece]
    rows: LossRows
    tokens: Tokens


def run_pass(policy: Policy, batches: Sequence[MicroBatch], losses: Sequence[TokenLoss]) -> list[HeadOutput]:
    """Adds each loss's gradient to the weights, unless gradients are off."""
    policy.cache_features([piece.prompt for batch in batches for piece in batch.pieces])
    run = _lockstep_pass if policy.sharding.lockstep else _shared_pass if policy.shares_prompts else _generic_pass
    return [output._replace(loss=output.loss.detach()) for output in run(policy, batches, losses)]


@torch.no_grad()
def measure(policy: Policy, batches: Sequence[MicroBatch]) -> list[HeadOutput]:
    """For the log-probs and entropies alone."""
    return run_pass(policy, batches, [lambda logprobs, _entropy, _rows: logprobs] * len(batches))


def _shared_pass(policy: Policy, batches: Sequence[MicroBatch], losses: Sequence[TokenLoss]) -> Iterator[HeadOutput]:
    # The graph is cut after the vision encoder, so that a group split over micro-batches still runs it once each way.
    encoded: dict[EncodedPrompt, Tensor] = {}
    cuts: dict[EncodedPrompt, Tensor] = {}
    unfinished: set[EncodedPrompt] = set()
    for batch, loss in zip(batches, losses, strict=True):
        prompts = _prompts_with_media(batch)
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in encoded]
        for prompt, features in zip(new, policy.features(new), strict=True):
            encoded[prompt] = features
            cuts[prompt] = features.detach().requires_grad_(features.requires_grad)
        output = _forward(policy, batch, loss, [cuts[prompt] for prompt in prompts])
        if output.loss.requires_grad:
            output.loss.backward()
        unfinished.update(prompts)
        unfinished.difference_update(piece.prompt for piece in batch.pieces if piece.last)
        if not unfinished:  # prompts that were encoded together share one graph
            trained = [prompt for prompt, cut in cuts.items() if cut.grad is not None]
            if trained:
                torch.autograd.backward(
                    [encoded[prompt] for prompt in trained], [cuts[prompt].grad for prompt in trained]
                )
            encoded.clear()
            cuts.clear()
        yield output


def _lockstep_pass(policy: Policy, batches: Sequence[MicroBatch], losses: Sequence[TokenLoss]) -> Iterator[HeadOutput]:
    """One forward and one backward for each micro-batch, as ZeRO needs. A split group runs a trained tower again."""

    def forward(batch: MicroBatch, loss: TokenLoss) -> HeadOutput:
        # One prompt at a time, since all ranks must call a trained encoder equally often.
        features = [policy.features([prompt])[0] for prompt in _prompts_with_media(batch)]
        return _forward(policy, batch, loss, features)

    for batch, loss in zip(batches, losses, strict=True):
        output = policy.sharding.forward(partial(forward, batch, loss), batch is batches[-1])
        if output.loss.requires_grad:
            policy.sharding.backward(output.loss)
        yield output


def _prompts_with_media(batch: MicroBatch) -> list[EncodedPrompt]:
    return [piece.prompt for piece in batch.pieces if piece.prompt.media_key]


def _forward(policy: Policy, batch: MicroBatch, loss: TokenLoss, features: Sequence[Tensor]) -> HeadOutput:
    def head(hidden: Tensor) -> HeadOutput:
        if isinstance(loss, PolicyLoss) and loss.needs_whole_sequences:
            logprobs, entropy = fused_logprobs(hidden, policy.head_weight(), batch.tokens, policy.kernels.softmax)
            return HeadOutput(loss(logprobs, entropy, slice(None)).sum(), logprobs.detach(), entropy.detach())
        return fused_loss(hidden, policy.head_weight(), batch.tokens, loss, policy.kernels.softmax)

    hidden = _completion_states(policy, batch, features)
    return policy.sharding.with_head(head, hidden)


def _completion_states(policy: Policy, batch: MicroBatch, features: Sequence[Tensor]) -> Tensor:
    """The hidden state that predicts each trained token, from one row of `[prompt | c1 | ... | cG]` per piece."""
    ids, positions, predictors, start = [], [], [], 0
    for piece in batch.pieces:
        ids.append(piece.prompt.ids)
        positions.append(piece.prompt.positions)
        start += len(piece.prompt)
        prompt_end = start - 1
        for completion in piece.completions:
            ids.append(torch.tensor(completion.fed, dtype=torch.long))
            own = piece.prompt.next_position + torch.arange(len(completion.fed))
            positions.append(own.expand(len(piece.prompt.positions), -1))
            predictors += [prompt_end, *range(start, start + len(completion.fed))]
            start += len(completion.fed)
    shapes = [(len(piece.prompt), [len(each.fed) for each in piece.completions]) for piece in batch.pieces]
    layout = Layout.of(shapes, policy.device)

    def attend(_: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return shared_prompt_attention(query, key, value, layout, scale, policy.kernels.varlen)

    read = torch.tensor(predictors)[batch.rows.index]
    return policy.hidden_states(torch.cat(ids), torch.cat(positions, dim=1), features, attend, read)


def _generic_pass(policy: Policy, batches: Sequence[MicroBatch], losses: Sequence[TokenLoss]) -> Iterator[HeadOutput]:
    """Uses the model's own logits, which it may scale or cap. Only one completion's exist at a time."""
    for batch, loss in zip(batches, losses, strict=True):
        outputs, start = [], 0
        for prompt, completion in ((piece.prompt, each) for piece in batch.pieces for each in piece.completions):
            rows = slice(start, start + completion.rows)
            inputs = _continued(prompt.inputs_for(policy.device, policy.dtype), completion.fed)
            length = len(completion.sampled.ids)
            logits = policy.model(**inputs, use_cache=False, logits_to_keep=length).logits[0, -length:]
            logprobs, entropy = logprobs_and_entropy(logits[batch.rows.offsets[rows]].float(), batch.tokens[rows])
            value = loss(logprobs, entropy, rows).sum()
            if value.requires_grad:
                value.backward()
            outputs.append((value.detach(), logprobs.detach(), entropy.detach()))
            start = rows.stop
        values, all_logprobs, all_entropy = zip(*outputs, strict=True)
        yield HeadOutput(torch.stack(values).sum(), torch.cat(all_logprobs), torch.cat(all_entropy))


def _continued(inputs: dict[str, Tensor], ids: Sequence[int]) -> dict[str, Tensor]:
    """Lengthens every input that has an entry for each token."""
    for name, value in inputs.items():
        if name == "input_ids":
            inputs[name] = torch.cat([value, value.new_tensor([ids])], dim=1)
        elif name.endswith("token_type_ids"):
            inputs[name] = torch.cat([value, value.new_zeros(1, len(ids))], dim=1)
        elif name in ("attention_mask", "cross_attention_mask"):
            inputs[name] = torch.cat([value, *[value[:, -1:]] * len(ids)], dim=1)
    return inputs
