"""How a policy's weights are spread over the ranks. This base class holds them whole."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

if TYPE_CHECKING:
    from mmrl.models.policy import Policy

_Result = TypeVar("_Result")


class Sharding:
    lockstep = False  # true if all ranks must call the same modules, in the same order, in each pass

    def forward(self, work: Callable[[], _Result], last: bool) -> _Result:
        """Runs one micro-batch, whose gradient completes the step's if `last` is true."""
        return work()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def with_head(self, work: Callable[[Tensor], _Result], hidden: Tensor) -> _Result:
        """Runs `work(hidden)` with the LM head's weights whole."""
        return work(hidden)

    def gathered(self, weights: Iterable[Tensor], to_change: bool = False) -> AbstractContextManager[Any]:
        """Returns a context in which these weights are whole on every rank."""
        return nullcontext()

    def whole(self, policy: "Policy") -> AbstractContextManager["Policy"]:
        """Returns a context that holds the policy in a form that each rank can run by itself."""
        return nullcontext(policy)
