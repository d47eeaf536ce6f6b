"""The `rollout` section."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mmrl.config.validation import ConfigSection
from mmrl.core.hosts import is_loopback

_WHOLE_DISTRIBUTION = "mmrl samples from the distribution that it trains, uncut; lower `temperature` instead"


class VllmConfig(ConfigSection):
    tensor_parallel: PositiveInt = 1
    """GPUs that hold one copy of the model."""
    gpu_memory: float | None = Field(default=None, gt=0, lt=1)
    """The share of a card for vLLM's weights and cache. By default 0.4, or 0.85 in a server."""
    sleep: bool = True
    """Free that share between rollouts."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `vllm.LLM`, such as `{enforce_eager: true}`."""

    _advice = {
        "gpu_memory_utilization": "did you mean 'gpu_memory'?",
        "tensor_parallel_size": "did you mean 'tensor_parallel'?",
    }

    def share(self, colocated: bool) -> float:
        return self.gpu_memory or (0.4 if colocated else 0.85)


class ServerConfig(ConfigSection):
    url: str = "http://127.0.0.1:8765"
    """Where `mmrl serve` listens."""
    timeout: PositiveFloat = 1800.0
    """Seconds for one rollout or one update of the weights."""
    retries: NonNegativeInt = 2
    """After a refused connection or 15 silent seconds, and when the server has lost its weights."""
    weights: Literal["http", "broadcast"] = "http"
    """`http` goes through the server's temporary folder, and `broadcast` straight to its GPUs over NCCL."""
    overlap: bool = False
    """Sample the next step while this one trains. Rollouts are then one step old, and never more."""

    @field_validator("url")
    @classmethod
    def _name_a_host_and_a_port(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname or not parts.port or parts.path.strip("/"):
            raise ValueError("should be http://HOST:PORT, where `mmrl serve` listens")
        return url

    @property
    def reaches_out(self) -> bool:
        """Whether gloo or NCCL must talk to another machine."""
        return self.weights == "broadcast" and not is_loopback(urlsplit(self.url).hostname or "")


class RolloutConfig(ConfigSection):
    backend: Literal["auto", "builtin", "vllm", "server"] = "auto"
    """`auto` is vLLM on a GPU where it is installed."""
    group_size: int = 8
    """Completions for each prompt."""
    max_new_tokens: PositiveInt = 256
    min_new_tokens: NonNegativeInt = 0
    temperature: float = 1.0
    """There is no top-p or top-k: the sampled distribution is the trained one."""
    batch_size: PositiveInt = 256
    """Completions that the built-in rollout decodes together. Further groups join, whole, as these finish."""
    importance_cap: float | None = Field(default=2.0, ge=1)
    """On the ratio of the trainer's probability to vLLM's, which weighs a token. `null` for no weights."""
    max_logprob_gap: PositiveFloat = 0.5
    """The `logprob_gap` at which the run stops; a temperature below 1 divides it. Rounding in bf16 gives under 0.1."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    server: ServerConfig = Field(default_factory=ServerConfig)

    _advice = {
        **dict.fromkeys(["top_p", "top_k", "min_p", "repetition_penalty"], _WHOLE_DISTRIBUTION),
        **dict.fromkeys(["n", "num_generations"], "did you mean 'group_size'?"),
    }

    @field_validator("group_size")
    @classmethod
    def _leave_something_to_compare(cls, size: int) -> int:
        if size < 2:
            raise ValueError("must be at least 2, because GRPO compares completions of one prompt")
        return size

    @field_validator("temperature")
    @classmethod
    def _let_completions_differ(cls, temperature: float) -> float:
        if temperature < 1e-3:
            raise ValueError("must be at least 0.001, or a group's completions are all alike (evaluation is greedy)")
        return temperature

    @model_validator(mode="after")
    def _order_the_lengths(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens cannot be above max_new_tokens ({self.max_new_tokens})")
        return self

    @model_validator(mode="after")
    def _overlap_only_with_a_server(self) -> Self:
        if self.server.overlap and self.backend != "server":
            raise ValueError("server.overlap needs `backend: server`, since the rollout must have GPUs of its own")
        return self
