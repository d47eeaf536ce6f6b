"""One stage's data, and its place in that data."""

from mmrl.config.stages import Stage
from mmrl.core.errors import UserError
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import open_sources
from mmrl.rollout.actor import Actor
from mmrl.rollout.collector import Collector, Demonstrations, Place, Rollouts
from mmrl.rollout.loader import TrainingFeed
from mmrl.run.checkpoints import State


class StageRun:
    def __init__(self, stage: Stage, router: Router) -> None:
        """Opens and looks over the data, which needs no model."""
        self.stage, self.config = stage, stage.config
        self._router = router.with_options(stage.config.tasks)
        self.bad_rows = BadRows(stage.config.data.max_bad_share)
        self.sources, self.eval_sources = open_sources(stage.config, self._router)
        self.bad_rows.look_over([*self.sources, *self.eval_sources])

    def begin(self, actor: Actor) -> None:
        self.actor = actor.with_settings(self.config, self._router)
        feed = TrainingFeed(self.sources, actor.family, self.config, self.bad_rows, actor.cluster)
        self.collector: Collector = (Demonstrations if self.config.algorithm.supervised else Rollouts)(self.actor, feed)
        self.place = Place(feed=feed.place())  # as of the last whole step

    def refuse_other_rows(self, state: State) -> None:
        for number, before in enumerate(state.rows):
            if (now := len(self.sources[number])) != before:
                raise UserError(
                    f"{self.stage.place}data.train.{number} has {now:,} rows and had {before:,} when "
                    f"{self.config.output} was trained, so its order is lost; restore them (a bad row can be mended in "
                    "place), or export the run and start a new one from the export"
                )

    def resume(self, state: State) -> None:
        self.place = state.place
        self.bad_rows.earlier = dict(zip(self.sources, map(set, state.bad_rows), strict=True))

    def is_due(self, every: int, steps_done: int) -> bool:
        return steps_done == self.stage.end or (every > 0 and (steps_done - self.stage.start) % every == 0)
