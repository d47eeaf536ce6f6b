"""The state of one completion while it is sampled."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from mmrl_kernels.paged_cache import CachedRow


@dataclass(eq=False)
class Row(CachedRow):
    """The cache holds all of a row's tokens but the last one sampled, which the model has yet to read."""

    position: int  # of the next token that the model reads
    history: Hashable  # equal for rows whose cached tokens are equal
    uniforms: list[float]  # one for each token of this turn
    ids: list[int] = field(default_factory=list)  # of this turn
    logprobs: list[float] = field(default_factory=list)

    def advance(self) -> None:
        """Records that the model has read the last token."""
        self.own.length += 1
        self.position += 1
