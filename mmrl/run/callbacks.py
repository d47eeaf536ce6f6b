"""Calls the user's callbacks, so that a faulty one stops the run where it can be saved."""

from collections.abc import Callable, Iterable

from mmrl.core.callback import Callback
from mmrl.core.errors import UserError
from mmrl.distributed.cluster import Cluster


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback], cluster: Cluster) -> None:
        self._callbacks, self._cluster = list(callbacks), cluster
        if others := [each for each in self._callbacks if not isinstance(each, Callback)]:
            raise UserError(f"callbacks: {others[0]!r} should be an instance of a subclass of mmrl.Callback")

    def tell(self, call: Callable[[Callback], None]) -> None:
        with self._cluster.sync_errors():
            for callback in self._callbacks if self._cluster.is_main else []:
                try:
                    call(callback)
                except Exception as error:
                    name = type(callback).__name__
                    raise UserError(f"the callback {name} failed with {type(error).__name__}: {error}") from error
