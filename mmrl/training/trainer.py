"""The GRPO loop."""

import math

from mmrl.algorithms.advantages import group_advantages
from mmrl.config.loading import ConfigLike, load_config
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import open_sources
from mmrl.errors import UserError
from mmrl.group import Group
from mmrl.reporting.console import notice
from mmrl.reporting.evaluation_metrics import evaluation_metrics
from mmrl.reporting.health import Health
from mmrl.reporting.metrics import Stopwatch, training_metrics
from mmrl.reporting.progress import Progress, show_progress
from mmrl.reporting.run_folder import RunFolder
from mmrl.training.actor import Actor
from mmrl.training.checkpoints import Checkpoint, save_checkpoint
from mmrl.training.evaluation import predict
from mmrl.training.feed import TrainingFeed
from mmrl.training.gradient import accumulate_gradient
from mmrl.training.optimizer import Optimizer
from mmrl.training.packing import Rollout


def train(config: ConfigLike) -> "Trainer":
    """Trains to the last step, from the latest checkpoint if `output` has one."""
    return Trainer(config).train()


class Trainer:
    """`config` is a path, a shipped config's name, a dict or a Config."""

    def __init__(self, config: ConfigLike) -> None:
        self.config = config = load_config(config)
        self._run = RunFolder(config)
        self._lock = self._run.claim()
        if checkpoint := Checkpoint.latest(self._run.path):
            checkpoint.refuse_changes(config, ["model", "data.train", "algorithm", "train.seed"])
        router, self._bad_rows = Router(config.tasks), BadRows(config.data.max_bad_share)
        sources, self._eval_sources = open_sources(config.data, router)
        self._bad_rows.look_over([*sources, *self._eval_sources])
        self._actor = Actor(config, router)
        self._feed = TrainingFeed(sources, self._actor.family, config, self._bad_rows)
        self._optimizer = Optimizer(self._actor.policy.trainable(), config.train)
        self._health = Health()
        self._progress = Progress()
        self.steps_done = 0
        if checkpoint:
            self._optimizer.load(checkpoint.tensors("weights"), checkpoint.tensors("optimizer"))
            self.steps_done, self._feed.mixture.drawn = checkpoint.step, checkpoint.drawn
        self.metrics = self._run.metrics_until(self.steps_done) if checkpoint else []
        self._saved_step, self._drawn = self.steps_done, list(self._feed.mixture.drawn)  # as of the last whole step
        self._begun = False

    def train(self) -> "Trainer":
        """Runs the steps that are left."""
        steps = self.config.train.steps
        if self.steps_done >= steps:
            notice(f"{self._run.path} has all {steps} steps. Raise train.steps to go on, or set another `output`.")
        else:
            notice(self._summary())
            with show_progress(self.steps_done, steps) as self._progress:
                while self.steps_done < steps:
                    self.step()
            self._progress = Progress()
            notice(f"Done. Metrics, rollouts and checkpoints are in {self._run.path}.")
        self._lock.release()
        return self

    def step(self) -> list[Group]:
        """Runs one step, with any evaluation and checkpoint that is due, and returns its groups."""
        self._begin()
        try:
            groups, metrics = self._learn(self.steps_done + 1)
        except UserError:  # bad rows or a failing verifier, found before the weights changed
            self._save()
            raise
        self.steps_done, self._drawn = self.steps_done + 1, list(self._feed.mixture.drawn)
        must_save = True  # an evaluation that fails must not cost the training
        try:
            if self._is_due(self.config.train.eval_every):
                metrics |= self.evaluate()
            must_save = self._is_due(self.config.train.save_every)
        finally:
            self._record(metrics, groups)
            if must_save:
                self._save()
        self._health.watch(metrics, groups)
        return groups

    def evaluate(self) -> dict[str, float]:
        """The current weights' metrics on `data.eval`."""
        with self._progress.evaluating(sum(map(len, self._eval_sources))) as advance:
            groups = predict(self._actor, self._eval_sources, self._bad_rows, advance)
        return evaluation_metrics(groups, self._actor.tasks) | self._bad_rows.metrics("eval", self._eval_sources)

    def _learn(self, step: int) -> tuple[list[Group], dict[str, float]]:
        actor, config, clock = self._actor, self.config, Stopwatch()
        with clock("data"):
            posed = self._feed.take(progress=min(1.0, (step - 1) / config.train.steps))
        with clock("rollout"):
            sampled = actor.sample(posed, config.rollout.group_size, config.rollout.temperature, f"step {step}")
        with clock("reward"):
            groups = actor.scorer.compare(actor.score(posed, sampled))
            advantages = [_assign_advantages(group) for group in groups]
        with clock("train"):
            rollouts = list(map(Rollout, (each.prompt for each in posed), sampled, advantages))
            self._optimizer.zero_gradients()
            gradient = accumulate_gradient(actor.policy, rollouts, config)
            norm = self._optimizer.step(step)
        return groups, {
            "step": step,
            **training_metrics(groups),
            **gradient.metrics,
            "grad_norm": norm,
            "learning_rate": self._optimizer.learning_rate(step),
            "skipped_update": float(not math.isfinite(norm)),
            **self._feed.metrics(),
            **clock.metrics(),
        }

    def _begin(self) -> None:
        if self._lock.superseded:
            raise UserError(f"a newer Trainer has taken over {self._run.path}; give each its own `output`")
        if not self._lock.release.alive:  # a step past the last, after `train` gave the folder up
            latest = Checkpoint.latest(self._run.path)
            if latest and latest.step > self.steps_done:
                raise UserError(f"{self._run.path} has been trained further since; make a new Trainer")
            self._lock = self._run.claim()
        if not self._begun:
            self._run.begin(self.steps_done)
            self._begun = True
        if not self.metrics and not self.steps_done and self._eval_sources:
            self._record({"step": 0} | self.evaluate(), [])

    def _save(self) -> None:
        if self.steps_done > self._saved_step:
            save_checkpoint(self.config, self.steps_done, self._drawn, self._optimizer.masters, self._optimizer.state())
            self._saved_step = self.steps_done

    def _is_due(self, every: int) -> bool:
        return self.steps_done == self.config.train.steps or (every > 0 and self.steps_done % every == 0)

    def _record(self, metrics: dict[str, float], groups: list[Group]) -> None:
        self.metrics.append(metrics)
        self._run.record(metrics, groups)
        self._progress.update(metrics)

    def _summary(self) -> str:
        policy = self._actor.policy
        trained = sum(weight.numel() for weight in policy.trainable().values())
        kernels = f", {policy.kernels.attention} attention, {policy.kernels.loss} loss" if policy.shares_prompts else ""
        resuming = f" Resuming after step {self.steps_done}." if self.steps_done else ""
        setup = f"{policy.device} ({str(policy.dtype).removeprefix('torch.')}{kernels})"
        return f"Training {trained:,} weights of {self.config.model.name} on {setup}.{resuming}"


def _assign_advantages(group: Group) -> list[float]:
    advantages = group_advantages(group.rewards)
    for completion, advantage in zip(group.completions, advantages, strict=True):
        completion.advantage = advantage
    return advantages
