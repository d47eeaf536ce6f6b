"""A run's folder as the trainer uses it: its lock, logs, report and checkpoints. The leading rank does the writing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.core.group import Group
from mmrl.distributed.cluster import Cluster
from mmrl.reporting.report import write_report
from mmrl.run.checkpoints import Checkpoint, State, complete, flush_to_disk, prune, save_checkpoint
from mmrl.run.folder import RunFolder, ranked_steps, read_metrics
from mmrl.run.gallery_items import GalleryItem
from mmrl.run.loggers import Loggers


class History:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        self._config, self._cluster, self._folder = config, cluster, RunFolder(config)
        self.path, self._loggers = self._folder.path, Loggers(config, cluster.is_main)
        with cluster.sync_errors():
            self._lock = self._folder.claim() if cluster.is_main else None
        with cluster.sync_errors():
            if not (self.path / ".lock").exists():
                raise UserError(f"output: rank {cluster.rank} cannot see {self.path}; put it on a disk that all share")
            self.checkpoint = Checkpoint.latest(self.path)
        self.saved_step = self.checkpoint.step if self.checkpoint else 0
        self.metrics = cluster.broadcast(
            read_metrics(self.path, self.saved_step) if self.checkpoint and cluster.is_main else []
        )
        self._begun, self._stage_ends = False, [stage.end for stage in stages_of(config)[:-1]]
        self.is_whole = True  # false after a failed write, when a further save would fail or be ahead of the logs
        if self.checkpoint:
            self.checkpoint.refuse_other_training(config)
            tasks = self.checkpoint.state.tasks
            if len(tasks) != cluster.size and any(own != tasks[0] for own in tasks):
                raise UserError(
                    f"{self.path} was trained by {len(tasks)} processes whose tasks hold different states, so it can "
                    f"go on only with {len(tasks)}; or export it, and start a new run from the export"
                )

    def take_over(self) -> None:
        """From any earlier Trainer of this process, once the new one is known to work."""
        if self._lock:
            self._lock.take_over()

    def weights_at(self, step: int) -> Mapping[str, Tensor]:
        """Of a stage's last step."""
        with self._cluster.sync_errors():
            if (folder := complete(self.path).get(step)) is None:
                raise UserError(
                    f"the KL term is against the weights of step {step}, whose checkpoint is gone from {self.path}; "
                    "put it back, or export the run and start a new one from the export"
                )
            return Checkpoint(folder).tensors("weights")

    def open(self, step: int) -> None:
        """Before each step. The first cuts the logs back to the checkpoint."""
        intact = self.is_whole
        with self._writing():
            if self._lock and self._lock.superseded:
                raise UserError(f"a newer Trainer has taken over {self.path}; give each its own `output`")
            if not intact:
                raise UserError(f"a write to {self.path} failed; make a new Trainer, which resumes from its checkpoint")
            if self._lock and not self._lock.release.alive:  # a step past the last, after `close`
                if max(complete(self.path), default=0) > step:
                    raise UserError(f"{self.path} has been trained further since; make a new Trainer")
                self._lock = self._folder.claim()
                self.take_over()
            if self._lock and not self._begun:
                self._folder.begin(step)
        self._begun = True
        with self._cluster.sync_errors():
            self._loggers.open(step)

    def pause(self) -> None:
        self._loggers.close()

    def close(self) -> None:
        if self._lock:
            try:
                write_report([self.path])
            except Exception as error:
                notice(f"Warning: the run is whole, but has no report: {error}")
            else:
                notice(f"The checkpoints and report.html are in {self.path}.")
            finally:
                self._lock.release()

    def record(self, metrics: dict[str, float], groups: Sequence[Group], exhibits: Sequence[GalleryItem]) -> None:
        self.metrics.append(metrics)
        with self._writing():
            if self._cluster.is_main:
                self._folder.show(exhibits)
                self._folder.record(metrics, groups)
        self._loggers.log(int(metrics["step"]), metrics)

    def record_evaluation(self, step: int, metrics: dict[str, float], exhibits: Sequence[GalleryItem]) -> None:
        """It joins that step's metrics."""
        if not step:
            return self.record({"step": 0} | metrics, [], exhibits)
        self.metrics[-1] |= metrics
        with self._writing():
            if self._cluster.is_main:
                self._folder.show(exhibits)
                self._folder.replace_last(self.metrics[-1])
        self._loggers.log(step, metrics)

    def best_steps(self) -> list[int]:
        """The `keep_best` best, where the earlier of equals is the better."""
        settings = self._config.train
        return ranked_steps(self.metrics, settings.best_metric)[: settings.keep_best] if settings.keep_best else []

    def save(self, state: State, tensors: Iterable[tuple[str, str, Tensor]]) -> Path:
        with self._writing():
            if self._cluster.is_main:  # a checkpoint must never be ahead of the logs
                flush_to_disk(*self._folder.logs)
        self.is_whole = False
        folder = save_checkpoint(self.path, state, tensors, self._cluster)
        self.is_whole, self.saved_step = True, state.step
        with self._writing():
            if self._cluster.is_main:
                prune(self.path, self._config.train.keep_last, also=[*self.best_steps(), *self._stage_ends])
        return folder

    @contextmanager
    def _writing(self) -> Iterator[None]:
        was_whole, self.is_whole = self.is_whole, False
        with self._cluster.sync_errors():
            try:
                yield
            except OSError as error:
                raise UserError(
                    f"cannot write in {self.path} ({error}). Its checkpoints are whole: free some space, and run the "
                    "command again"
                ) from None
        self.is_whole = was_whole
