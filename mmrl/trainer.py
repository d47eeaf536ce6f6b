"""The GRPO loop."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from mmrl.config.loading import ConfigLike, load_config
from mmrl.config.stages import stage_of_step, stages_of
from mmrl.core.callback import Callback
from mmrl.core.console import notice
from mmrl.core.errors import Interrupted, UserError, require
from mmrl.core.group import Group
from mmrl.core.oom import oom_hint
from mmrl.core.seeds import derive_seed, global_generators
from mmrl.data.routing import Router
from mmrl.distributed.cluster import SyncedError, join
from mmrl.evaluation import predict
from mmrl.learner.learner import Learner
from mmrl.learner.zero_settings import zero_stage
from mmrl.models.family import SharingFamily
from mmrl.models.loading import load_family
from mmrl.reporting.notebook import DrawnGroups, Metrics, run_html
from mmrl.reporting.progress import Progress, show_progress
from mmrl.rollout.actor import Actor
from mmrl.run.callbacks import Callbacks
from mmrl.run.checkpoints import State
from mmrl.run.gallery import Gallery
from mmrl.run.health import Health
from mmrl.run.profiling import profiled
from mmrl.run.signals import Interrupts
from mmrl.run.stage import StageRun
from mmrl.run.store import History
from mmrl.scoring.evaluation_metrics import evaluation_metrics
from mmrl.scoring.metrics import Stopwatch, training_metrics

if TYPE_CHECKING:
    from pandas import DataFrame


def train(config: ConfigLike, callbacks: Iterable[Callback] = ()) -> "Trainer":
    """Trains to the last step, from the latest checkpoint if `output` has one."""
    return Trainer(config, callbacks).train()


class Trainer:
    """`config` is a path, a shipped config's name, a dict or a Config. Under torchrun, every rank makes one."""

    def __init__(self, config: ConfigLike, callbacks: Iterable[Callback] = ()) -> None:
        self.config = config = load_config(config)
        self._cluster = cluster = join(config.distributed.timeout)
        self._callbacks = Callbacks(callbacks, cluster)
        self._history = history = History(config, cluster)
        self.metrics, self.steps_done, self._router = history.metrics, history.saved_step, Router(config.tasks)
        stages = stages_of(config)
        self._steps, left = stages[-1].end, stages[stage_of_step(stages, self.steps_done).number :]
        self._run, *self._runs_to_come = runs = [StageRun(stage, self._router) for stage in left]
        if history.checkpoint:
            self._run.refuse_other_rows(history.checkpoint.state)
        if (
            config.train.keep_best
            and "eval/" in config.train.best_metric
            and not any(each.eval_sources for each in runs)
        ):
            raise UserError("train.keep_best needs data.eval, or a train.best_metric such as `reward`")
        family = load_family(config.model)
        zero = zero_stage(config, cluster.size, isinstance(family, SharingFamily))
        with oom_hint("loading"):
            self._actor = Actor(config, family, self._router, cluster, zero)
            self._run.begin(self._actor)
            self._learner = Learner(self._run.actor, zero, history.checkpoint)
            self._set_reference()
        self._interrupts = Interrupts(
            cluster, at_once=cluster.size == 1 and not zero and not self._actor.sampler.foreign
        )
        self._health, self._progress = Health(self._run.config), Progress()
        self._gallery = Gallery(config, self._router.tasks, cluster)
        self._task_states = self._router.states()  # as of the last whole step
        if history.checkpoint:
            state = history.checkpoint.state
            self._task_states = state.tasks[cluster.rank % len(state.tasks)]
            self._run.resume(state)
            self._rewind()
        history.take_over()

    def train(self) -> "Trainer":
        """Runs the steps that are left. Ctrl-C or SIGTERM saves the last whole step, and raises KeyboardInterrupt."""
        steps, path = self._steps, self._history.path
        if self.steps_done >= steps and not self._lacks_evaluation():
            key = f"{self._run.stage.place}train.steps"
            notice(f"{path} has all {steps} steps. Raise {key} to go on, or set another `output`.")
        else:
            notice(self._learner.summary() + f" Resuming after step {self.steps_done}." * bool(self.steps_done))
            try:
                with (
                    show_progress(self.steps_done, steps, self._cluster.is_main) as self._progress,
                    self._saving_on_stop(),
                ):
                    self._history.open(self.steps_done)
                    self._catch_up()
                    while self.steps_done < steps:
                        self.step()
            finally:
                self._progress = Progress()
                self._history.pause()
        self._history.close()
        return self

    def step(self) -> list[Group]:
        """Runs one step, with any evaluation and checkpoint that is due, and returns its groups."""
        if not self._learner.is_whole:
            raise UserError("the last update failed half-way; make a new Trainer, which resumes from the checkpoint")
        self._history.open(self.steps_done)
        with self._saving_on_stop():
            self._catch_up()
            step = self.steps_done + 1
            trace = self._history.path / f"profile-step-{step}-rank-{self._cluster.rank}.json.gz"
            with profiled(trace if step == self.config.train.profile_step else None):
                groups, metrics = self._learn(step)
            self._history.record(metrics, groups, self._gallery.of_step(step, groups))
            self._progress.update(metrics)
            self._callbacks.tell(lambda each: each.on_step(step, dict(metrics), groups))
            self._evaluate_and_save()
            self._health.watch(metrics, groups)
            self._interrupts.check()
        return DrawnGroups(groups)

    def evaluate(self) -> dict[str, float]:
        """The current weights' metrics on the current stage's `data.eval`."""
        return Metrics(self._evaluate()[1])

    def dataframe(self) -> "DataFrame":
        """`metrics`, with a row for each step."""
        require("pandas", "Trainer.dataframe")
        from pandas import DataFrame

        return DataFrame(self.metrics, columns=None if self.metrics else ["step"]).set_index("step")

    def __repr__(self) -> str:
        return f"<Trainer at step {self.steps_done} of {self._steps} in {self._history.path}>"

    def _repr_html_(self) -> str | None:
        return run_html(self._history.path) if self.metrics else None

    def _evaluate(self) -> tuple[list[Group], dict[str, float]]:
        run = self._run
        self._gallery.forget()
        with self._progress.evaluating(sum(map(len, run.eval_sources))) as advance, self._seeded("eval"):

            def between_batches(rows: int) -> None:
                advance(rows)
                self._interrupts.check()

            groups = predict(run.actor, run.eval_sources, run.bad_rows, between_batches, self._gallery.watch)
            with self._cluster.sync_errors():
                metrics = evaluation_metrics(groups, self._actor.tasks) if self._cluster.is_main else {}
        return groups, self._cluster.broadcast(metrics) | run.bad_rows.metrics("eval", run.eval_sources)

    def _learn(self, step: int) -> tuple[list[Group], dict[str, float]]:
        clock, stage = Stopwatch(), self._run.stage
        with self._interrupts.allowed(), self._seeded("train"):
            experience = self._run.collector.collect(step - stage.start, clock)
            self._interrupts.check()
            with clock("train"):
                gradient = self._learner.accumulate(experience.rollouts)
            task_states = self._router.states()
        learned = self._learner.update(step - stage.start, gradient, clock)
        self.steps_done, self._run.place, self._task_states = step, experience.place, task_states
        return experience.groups, {
            "step": step,
            **({"stage": stage.number} if stage.name else {}),
            **training_metrics(experience.groups),
            **learned,
            **experience.metrics,
            **clock.metrics(),
            **self._learner.speed_metrics(experience.groups, gradient, clock),
        }

    def _catch_up(self) -> None:
        """Makes up for an evaluation that is due, as after an interrupt, and begins the next stage if it is time."""
        if self._lacks_evaluation():
            self._evaluate_and_save()
        if self._runs_to_come and self.steps_done == self._run.stage.end:
            self._save()
            self._runs_to_come[0].begin(self._actor)
            self._run = self._runs_to_come.pop(0)
            self._learner.restart(self._run.actor)
            self._set_reference()
            self._health = Health(self._run.config)
            notice(f"Step {self.steps_done + 1} begins the stage {self._run.stage.name}.")

    def _set_reference(self) -> None:
        if self._run.stage.start and self._run.config.algorithm.kl_coef:
            self._actor.policy.load_reference(self._history.weights_at(self._run.stage.start))

    def _evaluate_and_save(self) -> None:
        if self._lacks_evaluation():
            try:
                with self._interrupts.allowed():
                    groups, metrics = self._evaluate()
            except (Exception, KeyboardInterrupt):
                if self._cluster.size == 1:  # whatever went wrong there must not cost the training
                    self._save()
                raise
            self._task_states = self._router.states()
            self._history.record_evaluation(self.steps_done, metrics, self._gallery.of_evaluation(self.steps_done))
            self._progress.update({"step": self.steps_done} | metrics)
            self._callbacks.tell(lambda each: each.on_evaluation(self.steps_done, metrics, groups))
        if self.steps_done in self._history.best_steps() or self._run.is_due(
            self._run.config.train.save_every, self.steps_done
        ):
            self._save()

    @contextmanager
    def _saving_on_stop(self) -> Iterator[None]:
        """A signal, bad rows or a failing verifier drop the step at hand, and keep those before it."""
        with self._interrupts.caught():
            try:
                yield
            except BaseException as error:
                self._rewind()
                if isinstance(error, Interrupted | (SyncedError if self._cluster.size > 1 else UserError)):
                    self._save()
                raise

    def _rewind(self) -> None:
        self._run.collector.rewind(self._run.place)
        self._router.restore(self._task_states)

    def _save(self) -> None:
        if self.steps_done > self._history.saved_step and self._history.is_whole and self._learner.is_whole:
            state = State(
                step=self.steps_done,
                config=self.config.model_dump(mode="json"),
                dtype=str(self._actor.policy.dtype).removeprefix("torch."),
                rows=list(map(len, self._run.sources)),
                bad_rows=[sorted(self._run.bad_rows.met(source)) for source in self._run.sources],
                place=self._run.place,
                tasks=self._cluster.all_gather(self._task_states),
            )
            folder = self._history.save(state, self._learner.optimizer.tensors())
            self._callbacks.tell(lambda each: each.on_save(state.step, folder))

    def _lacks_evaluation(self) -> bool:
        run = self._run
        if not run.eval_sources or (self.steps_done and not run.is_due(run.config.train.eval_every, self.steps_done)):
            return False
        if self.steps_done == run.stage.start > 0:  # that step was the stage's before
            return False
        return "eval/accuracy" not in self.metrics[-1] if self.metrics else not self.steps_done

    def _seeded(self, purpose: str) -> AbstractContextManager[None]:
        return global_generators(derive_seed(self.config.train.seed, purpose, self.steps_done, self._cluster.rank))
