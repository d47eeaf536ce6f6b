"""Plain versions of the operators that only CUDA has, or that a CPU does in another way."""

from itertools import pairwise

import torch


def _attention_weights(query, key, value, query_starts, key_starts, is_causal, scale):
    """Checks what the flash kernel demands, and yields each sequence's rows, weights, keys and values in fp32."""
    if query.dtype not in (torch.bfloat16, torch.float16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert query_starts[-1] == len(query) and key_starts[-1] == len(key)
    repeats = query.shape[1] // key.shape[1]
    for query_bounds, key_bounds in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        query_rows = slice(*query_bounds)
        key_rows = slice(*key_bounds)
        keys, values = (part[key_rows].float().repeat_interleave(repeats, 1) for part in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[query_rows].float(), keys) * scale
        if is_causal:
            queries = scores.shape[1]
            is_seen = torch.ones(queries, len(keys), dtype=torch.bool).tril(len(keys) - queries)
            scores = scores.masked_fill(~is_seen, -torch.inf)
        yield query_rows, key_rows, scores.softmax(-1), keys, values


def _flash_forward(
    query, key, value, query_starts, key_starts, most_queries, most_keys, is_causal=False, scale=None, *_
):
    assert most_queries >= query_starts.diff().max() and most_keys >= key_starts.diff().max()
    sequences = _attention_weights(query, key, value, query_starts, key_starts, is_causal, scale)
    outputs = [torch.einsum("hqk,khd->qhd", weights, values) for _, _, weights, _, values in sequences]
    log_sum_exp = torch.zeros(query.shape[1], len(query))  # only the backward pass would read these two
    random_state = torch.zeros(2, dtype=torch.uint64)
    return torch.cat(outputs).to(query.dtype), log_sum_exp, random_state


def _flash_backward(gradient, query, key, value, _output, _log_sum_exp, query_starts, key_starts, *more):
    _most_queries, _most_keys, is_causal, _random_state, scale, *_ = more
    of_query, of_key, of_value = (torch.zeros(part.shape, dtype=part.dtype) for part in (query, key, value))

    def by_key_head(by_query_head):
        return by_query_head.unflatten(1, (key.shape[1], -1)).sum(2)

    sequences = _attention_weights(query, key, value, query_starts, key_starts, is_causal, scale)
    for query_rows, key_rows, weights, keys, values in sequences:
        of_output = gradient[query_rows].float()
        of_weights = torch.einsum("qhd,khd->hqk", of_output, values)
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
        of_query[query_rows] = torch.einsum("hqk,khd->qhd", of_scores, keys)
        of_key[key_rows] = by_key_head(torch.einsum("hqk,qhd->khd", of_scores, query[query_rows].float()))
        of_value[key_rows] = by_key_head(torch.einsum("hqk,qhd->khd", weights, of_output))
    return of_query, of_key, of_value


def _accumulating_in_fp32(matmul):
    """A GPU does so anyway, and most CPUs are very slow in bfloat16."""

    def run(*matrices, **options):
        if len({matrix.dtype for matrix in matrices}) > 1:
            raise RuntimeError("mat1 and mat2 must have the same dtype")
        if matrices[0].dtype != torch.bfloat16:
            return matmul(*matrices, **options)
        return matmul(*(matrix.float() for matrix in matrices), **options).bfloat16()

    return run


ON_THE_DEVICE = {
    "aten.mm.default": _accumulating_in_fp32(torch.mm),
    "aten.addmm.default": _accumulating_in_fp32(torch.addmm),
    "aten.mm.dtype": lambda left, right, dtype: (left.float() @ right.float()).to(dtype),
    "aten.addmm.dtype_out": lambda total, left, right, _dtype, out: out.copy_(total + left.float() @ right.float()),
    "aten.histc.default": lambda values, *bins: torch.histc(values.float(), *bins).to(values.dtype),
    "torch_attn._varlen_attn.default": _flash_forward,
    "torch_attn._varlen_attn_backward.default": _flash_backward,
}
