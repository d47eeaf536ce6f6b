"""Chooses the groups that a run's gallery shows. Each is drawn on the rank that holds its media."""

from collections.abc import Mapping, Sequence

from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import notice
from mmrl.core.group import Group
from mmrl.core.task import Task
from mmrl.data.source import Source
from mmrl.distributed.cluster import Cluster
from mmrl.run.gallery_items import GalleryItem, gallery_item

_STEPS = 50  # of a run, however long
_GROUPS, _HELD_OUT_ROWS = 2, 8  # of each source


class Gallery:
    def __init__(self, config: Config, tasks: Mapping[str, Task], cluster: Cluster) -> None:
        self._is_on, self._tasks, self._cluster = config.logging.gallery, tasks, cluster
        stages = stages_of(config)
        self._stride = -(-stages[-1].end // _STEPS)
        self._edges = {step for stage in stages for step in (stage.start + 1, stage.end)}
        self._held_out: dict[tuple[str, int], GalleryItem] = {}
        self._faulty_tasks: set[str] = set()

    def of_step(self, step: int, groups: Sequence[Group]) -> list[GalleryItem]:
        """Each source's first groups, which are as good as random ones."""
        if not self._is_on or (step % self._stride and step not in self._edges):
            return []
        own, sources = {}, [group.sample.source for group in groups]
        for number, group in enumerate(groups):
            has_media = len(group.sample.images) + len(group.sample.videos) == len(group.context.frames)
            if has_media and sources[:number].count(group.sample.source) < _GROUPS:
                own[number] = self._exhibit(group).model_copy(update={"step": step})
        return list(self._cluster.merge(own).values())

    def forget(self) -> None:
        """Before an evaluation, since the last one may have been cut short."""
        self._held_out = {}

    def watch(self, source: Source, own: Mapping[int, Group]) -> None:
        """Gets an evaluation's batches while they have their media. Every evaluation shows the same rows."""
        chosen = {number * len(source) // _HELD_OUT_ROWS for number in range(_HELD_OUT_ROWS)}
        for row in sorted(chosen & own.keys()) if self._is_on else []:
            self._held_out[source.name, row] = self._exhibit(own[row]).model_copy(update={"row": row})

    def of_evaluation(self, step: int) -> list[GalleryItem]:
        """What all ranks have watched."""
        merged = {key: each for part in self._cluster.all_gather(self._held_out) for key, each in part.items()}
        return [merged[key].model_copy(update={"step": step}) for key in sorted(merged)]

    def _exhibit(self, group: Group) -> GalleryItem:
        shown = gallery_item(group, self._tasks[group.sample.task])
        if shown.fault and shown.task not in self._faulty_tasks:
            self._faulty_tasks.add(shown.task)
            notice(
                f"Warning: row {shown.id} of task {shown.task} cannot be drawn ({shown.fault}). Training goes on.", True
            )
        return shown
