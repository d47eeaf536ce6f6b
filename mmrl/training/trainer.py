"""The GRPO loop."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mmrl.config.loading import ConfigLike, load_config
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import open_sources
from mmrl.distributed.cluster import Agreed, join
from mmrl.distributed.zero_settings import zero_stage
from mmrl.errors import Interrupted, UserError
from mmrl.group import Group
from mmrl.models.family import SharingFamily
from mmrl.models.loading import load_family
from mmrl.reporting.console import notice
from mmrl.reporting.evaluation_metrics import evaluation_metrics
from mmrl.reporting.health import Health
from mmrl.reporting.metrics import Stopwatch, training_metrics
from mmrl.reporting.progress import Progress, show_progress
from mmrl.training.actor import Actor
from mmrl.training.checkpoints import State
from mmrl.training.collector import Collector
from mmrl.training.evaluation import predict
from mmrl.training.feed import TrainingFeed
from mmrl.training.history import History
from mmrl.training.interrupts import Interrupts
from mmrl.training.learner import Learner
from mmrl.training.memory_faults import advising
from mmrl.training.profiling import profiled
from mmrl.training.randomness import derive_seed, global_generators


def train(config: ConfigLike) -> "Trainer":
    """Trains to the last step, from the latest checkpoint if `output` has one."""
    return Trainer(config).train()


class Trainer:
    """`config` is a path, a shipped config's name, a dict or a Config. Under torchrun, every rank makes one."""

    def __init__(self, config: ConfigLike) -> None:
        self.config = config = load_config(config)
        self._cluster = cluster = join(config.distributed.timeout)
        self._history = history = History(config, cluster)
        self._router, self._bad_rows = Router(config.tasks), BadRows(config.data.max_bad_share)
        self._sources, self._eval_sources = open_sources(config.data, self._router)
        history.refuse_other_rows(self._sources)
        if config.train.keep_best and "eval/" in config.train.best_metric and not self._eval_sources:
            raise UserError("train.keep_best needs data.eval, or a train.best_metric such as `reward`")
        self._bad_rows.look_over([*self._sources, *self._eval_sources])
        family = load_family(config.model)
        stage = zero_stage(config, cluster.size, isinstance(family, SharingFamily))
        with advising("loading"):
            self._actor = Actor(config, family, self._router, cluster, stage)
            self._learner = Learner(self._actor, stage, history.checkpoint)
        self._feed = TrainingFeed(self._sources, family, config, self._bad_rows, cluster)
        self._collector = Collector(self._actor, self._feed)
        is_plain = cluster.size == 1 and not stage and not self._actor.sampler.foreign
        self._interrupts = Interrupts(cluster, at_once=is_plain)
        self._health, self._progress = Health(), Progress()
        self.metrics, self.steps_done = history.metrics, history.saved_step
        # As of the last whole step.
        self._drawn, self._task_states = list(self._feed.mixture.drawn), self._router.states()
        if history.checkpoint:
            state = history.checkpoint.state
            self._drawn, self._task_states = state.drawn, state.tasks[cluster.rank % len(state.tasks)]
            self._bad_rows.earlier = dict(zip(self._sources, map(set, state.bad_rows), strict=True))
            self._rewind()

    def train(self) -> "Trainer":
        """Runs the steps that are left. Ctrl-C or SIGTERM saves the last whole step, and raises KeyboardInterrupt."""
        steps, path = self.config.train.steps, self._history.path
        if self.steps_done >= steps and not self._lacks_evaluation():
            notice(f"{path} has all {steps} steps. Raise train.steps to go on, or set another `output`.")
        else:
            notice(self._learner.summary() + f" Resuming after step {self.steps_done}." * bool(self.steps_done))
            with show_progress(self.steps_done, steps, self._cluster.leads) as self._progress, self._saving_on_stop():
                self._begin()
                while self.steps_done < steps:
                    self.step()
            self._progress = Progress()
            notice(f"Done. Metrics, rollouts and checkpoints are in {path}.")
        self._history.close()
        return self

    def step(self) -> list[Group]:
        """Runs one step, with any evaluation and checkpoint that is due, and returns its groups."""
        self._history.open(self.steps_done)
        with self._saving_on_stop():
            self._begin()
            step = self.steps_done + 1
            trace = self._history.path / f"profile-step-{step}-rank-{self._cluster.rank}.json.gz"
            with profiled(trace if step == self.config.train.profile_step else None):
                groups, metrics = self._learn(step)
            self._history.record(metrics, groups)
            self._progress.update(metrics)
            self._evaluate_and_save()
            self._health.watch(metrics, groups)
            self._interrupts.check()
        return groups

    def evaluate(self) -> dict[str, float]:
        """The current weights' metrics on `data.eval`."""
        with self._progress.evaluating(sum(map(len, self._eval_sources))) as advance, self._seeded("eval"):

            def between_batches(rows: int) -> None:
                advance(rows)
                self._interrupts.check()

            groups = predict(self._actor, self._eval_sources, self._bad_rows, between_batches)
            with self._cluster.agreeing():
                metrics = evaluation_metrics(groups, self._actor.tasks) if self._cluster.leads else {}
        return self._cluster.share(metrics) | self._bad_rows.metrics("eval", self._eval_sources)

    def _learn(self, step: int) -> tuple[list[Group], dict[str, float]]:
        clock = Stopwatch()
        with self._interrupts.allowed(), self._seeded("train"):
            experience = self._collector.collect(step, clock)
            self._interrupts.check()
            with clock("train"):
                gradient = self._learner.accumulate(experience.rollouts)
            task_states = self._router.states()
        with clock("update"):
            norm = self._learner.update(step)
        self.steps_done, self._drawn, self._task_states = step, experience.drawn, task_states
        return experience.groups, {
            "step": step,
            **training_metrics(experience.groups),
            **gradient.metrics,
            "grad_norm": norm,
            "learning_rate": self._learner.optimizer.learning_rate(step),
            "skipped_update": float(not math.isfinite(norm)),
            **experience.metrics,
            **clock.metrics(),
        }

    def _begin(self) -> None:
        """Makes up for an evaluation that is due: before training, or because the last was interrupted."""
        self._history.open(self.steps_done)
        if self._lacks_evaluation():
            self._evaluate_and_save()

    def _evaluate_and_save(self) -> None:
        if self._lacks_evaluation():
            try:
                with self._interrupts.allowed():
                    metrics = self.evaluate()
            except (Exception, KeyboardInterrupt):
                if self._cluster.size == 1:  # whatever went wrong there must not cost the training
                    self._save()
                raise
            self._task_states = self._router.states()
            if self.steps_done:
                self._history.amend(metrics)
            else:
                self._history.record({"step": 0} | metrics, [])
            self._progress.update({"step": self.steps_done} | metrics)
        if self.steps_done in self._history.best_steps() or self._is_due(self.config.train.save_every):
            self._save()

    @contextmanager
    def _saving_on_stop(self) -> Iterator[None]:
        """A signal, bad rows or a failing verifier drop the step at hand, and keep those before it."""
        with self._interrupts.caught():
            try:
                yield
            except BaseException as error:
                self._rewind()
                if isinstance(error, Interrupted | (Agreed if self._cluster.size > 1 else UserError)):
                    self._save()
                raise

    def _rewind(self) -> None:
        self._collector.rewind(self._drawn)
        self._router.restore(self._task_states)

    def _save(self) -> None:
        if self.steps_done > self._history.saved_step and self._history.is_whole and self._learner.is_whole:
            state = State(
                step=self.steps_done,
                config=self.config.model_dump(mode="json"),
                dtype=str(self._actor.policy.dtype).removeprefix("torch."),
                rows=list(map(len, self._sources)),
                drawn=self._drawn,
                bad_rows=[sorted(self._bad_rows.met(source)) for source in self._sources],
                tasks=self._cluster.gather(self._task_states),
            )
            self._history.save(state, self._learner.optimizer.tensors())

    def _lacks_evaluation(self) -> bool:
        if not self._eval_sources or (self.steps_done and not self._is_due(self.config.train.eval_every)):
            return False
        return "eval/accuracy" not in self.metrics[-1] if self.metrics else not self.steps_done

    def _is_due(self, every: int) -> bool:
        return self.steps_done == self.config.train.steps or (every > 0 and self.steps_done % every == 0)

    def _seeded(self, purpose: str) -> AbstractContextManager[None]:
        return global_generators(derive_seed(self.config.train.seed, purpose, self.steps_done, self._cluster.rank))
