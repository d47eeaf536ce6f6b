"""What vLLM is asked, in a form that can cross a network: JSON and raw pixels, with nothing pickled."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from mmrl.core.errors import UserError
from mmrl.inference.sampling import Sampling
from mmrl.models.family import EncodedPrompt, EngineInputs
from mmrl.models.policy import Policy
from mmrl_kernels.softmax import BANNED

_MOST_BANS = 1024  # vLLM's limit on `logit_bias`


@dataclass(frozen=True)
class Rules:
    """The distribution to sample from, which is the one that the trainer computes."""

    group_size: int
    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    end_ids: list[int]
    banned_ids: list[int]

    @classmethod
    def of(cls, policy: Policy, sampling: Sampling) -> "Rules":
        limits = sampling.group_size, sampling.max_new_tokens, sampling.min_new_tokens, sampling.temperature
        return cls(*limits, policy.end_ids, banned_ids(policy))


@dataclass(frozen=True)
class Request:
    inputs: EngineInputs
    expected_ids: list[int]  # with placeholders expanded, as the trainer reads them
    seed: int


def banned_ids(policy: Policy) -> list[int]:
    ids: list[int] = (policy.bans >= BANNED).nonzero().squeeze(1).tolist()
    if len(ids) > _MOST_BANS:
        raise UserError(f"vLLM cannot keep this model's {len(ids)} unused ids out; set rollout.backend=builtin")
    return ids


def make_requests(policy: Policy, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> list[Request]:
    return [
        Request(policy.family.engine_inputs(prompt), prompt.ids.tolist(), sampling.seeds[number])
        for number, prompt in enumerate(prompts)
    ]


def encode_requests(requests: Sequence[Request], rules: Rules) -> bytes:
    arrays: dict[str, Any] = {}

    def stored(array: Any) -> str:
        arrays[name := str(len(arrays))] = array
        return name

    def described(inputs: EngineInputs) -> dict[str, Any]:
        return vars(inputs) | {kind: list(map(stored, getattr(inputs, kind))) for kind in ("images", "videos")}

    header = {
        "rules": asdict(rules),
        "requests": [vars(each) | {"inputs": described(each.inputs)} for each in requests],
    }
    return save(arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def decode_requests(body: bytes) -> tuple[list[Request], Rules]:
    arrays = load(body)
    header, requests = json.loads(arrays["header"].tobytes()), []
    for each in header["requests"]:
        inputs = EngineInputs(**each["inputs"])
        media = {kind: [arrays[name] for name in getattr(inputs, kind)] for kind in ("images", "videos")}
        requests.append(Request(**each | {"inputs": replace(inputs, **media)}))  # type: ignore[arg-type]
    return requests, Rules(**header["rules"])
