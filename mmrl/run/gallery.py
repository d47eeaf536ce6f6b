"""Chooses the groups that a run's report shows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import notice
from mmrl.core.group import Group
from mmrl.core.task import Task
from mmrl.data.source import Source
from mmrl.distributed.cluster import Cluster
from mmrl.run.gallery_items import GalleryItem, gallery_item

_STEPS_PER_RUN = 50  # however long the run is
_GROUPS_PER_SOURCE = 2
_HELD_OUT_ROWS_PER_SOURCE = 8


class Gallery:
    """Turns a few training groups and held-out rows into gallery items.

    Each item is drawn on the rank that holds its media, so all ranks must call `of_step` and `of_evaluation` together.
    """

    def __init__(self, config: Config, tasks: Mapping[str, Task], cluster: Cluster) -> None:
        self._is_on = config.logging.gallery
        self._tasks = tasks
        self._cluster = cluster
        stages = stages_of(config)
        self._step_stride = math.ceil(stages[-1].end / _STEPS_PER_RUN)
        first_steps = {stage.start + 1 for stage in stages}
        last_steps = {stage.end for stage in stages}
        self._steps_always_shown = first_steps | last_steps
        self._held_out: dict[tuple[str, int], GalleryItem] = {}  # by source and row
        self._warned_tasks: set[str] = set()

    def of_step(self, step: int, groups: Sequence[Group]) -> list[GalleryItem]:
        """Returns the items of a training step, or none if the gallery skips this step.

        It takes each source's first groups. The rows come in random order, so these are a fair sample.
        """
        is_shown = step % self._step_stride == 0 or step in self._steps_always_shown
        if not self._is_on or not is_shown:
            return []
        local_items = {}
        groups_seen = Counter[str]()
        for index, group in enumerate(groups):
            sample = group.sample
            groups_seen[sample.source] += 1
            # Groups that came from another rank have been stripped of their media.
            has_media = len(sample.images) + len(sample.videos) == len(group.context.frames)
            if has_media and groups_seen[sample.source] <= _GROUPS_PER_SOURCE:
                local_items[index] = self._draw_item(group).model_copy(update={"step": step})
        return list(self._cluster.merge(local_items).values())

    def forget(self) -> None:
        """Drops the held-out items. Call it before an evaluation, since the last one may have been interrupted."""
        self._held_out = {}

    def watch(self, source: Source, groups_by_row: Mapping[int, Group]) -> None:
        """Takes one of this rank's evaluation batches while it still has its media, and draws the chosen rows in it.

        The chosen rows are evenly spaced in the source, so every evaluation shows the same ones.
        """
        if not self._is_on:
            return
        chosen_rows = {index * len(source) // _HELD_OUT_ROWS_PER_SOURCE for index in range(_HELD_OUT_ROWS_PER_SOURCE)}
        for row in sorted(chosen_rows & groups_by_row.keys()):
            self._held_out[source.name, row] = self._draw_item(groups_by_row[row]).model_copy(update={"row": row})

    def of_evaluation(self, step: int) -> list[GalleryItem]:
        """Returns the items that `watch` drew on all ranks, ordered by source and row."""
        items: dict[tuple[str, int], GalleryItem] = {}
        for rank_items in self._cluster.all_gather(self._held_out):
            items |= rank_items
        return [items[key].model_copy(update={"step": step}) for key in sorted(items)]

    def _draw_item(self, group: Group) -> GalleryItem:
        """Returns the group's item. The first time that a task fails to draw, it also warns."""
        item = gallery_item(group, self._tasks[group.sample.task])
        if item.fault and item.task not in self._warned_tasks:
            self._warned_tasks.add(item.task)
            notice(
                f"Warning: row {item.id} of task {item.task} cannot be drawn ({item.fault}), so the report lacks its "
                "picture. Training goes on.",
                from_any_rank=True,
            )
        return item
