"""Samples and scores every row of a source, as an evaluation does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from mmrl.core.errors import UserError, plugin_code
from mmrl.core.group import Group
from mmrl.core.trajectory import PreparedPrompt
from mmrl.data.bad_rows import BadRows
from mmrl.data.source import Source
from mmrl.rollout.actor import Actor
from mmrl.rollout.loader import sweep

_PROMPTS_AT_ONCE = 32  # bounds the decoded media in memory


def score_rows(
    actor: Actor,
    sources: Sequence[Source],
    bad_rows: BadRows,
    after_batch: Callable[[int], None] = lambda _: None,
    watch: Callable[[Source, Mapping[int, Group]], None] | None = None,
    samples: int = 0,
) -> list[Group]:
    """Returns all ranks' groups, in the order of the rows.

    `watch` gets each of this rank's batches while it still has the media that the model saw. `after_batch` then gets
    the number of rows that all ranks have finished in that batch.
    """
    groups: list[Group] = []
    for source in sources:
        for batch in predictions(actor, source, bad_rows, samples):
            if watch:
                watch(source, batch)
            for row, group in batch.items():
                # Decoded images would fill the memory, so the row's own paths or bytes take their place.
                group.sample = replace(group.sample, images=source.sample(row).images)
            gathered = actor.all_gather(batch, needs_media=lambda _: True)
            groups += gathered.values()
            after_batch(len(gathered))
    return groups


def predictions(actor: Actor, source: Source, bad_rows: BadRows, samples: int) -> Iterator[dict[int, Group]]:
    """Yields this rank's usable rows in batches, by row number.

    Each row has `samples` completions at the rollout's temperature, or one greedy completion if that is 0.
    """
    cluster = actor.cluster
    outcomes = sweep(source, range(cluster.rank, len(source), cluster.size), actor.family, actor.config)
    # Every rank runs the same number of batches, even if its last one is empty.
    for _ in range(0, len(source), _PROMPTS_AT_ONCE * cluster.size):
        yield _predict_batch(actor, source, bad_rows, samples, islice(outcomes, _PROMPTS_AT_ONCE))


def _predict_batch(
    actor: Actor,
    source: Source,
    bad_rows: BadRows,
    samples: int,
    rows: Iterable[tuple[int, PreparedPrompt | UserError]],
) -> dict[int, Group]:
    """Returns only the scores, so that the batch's pixels and features are freed before the next one loads."""
    prompts = []
    local_errors = {}
    with actor.cluster.sync_errors(), plugin_code():
        for row, outcome in rows:
            if isinstance(outcome, UserError):
                local_errors[row] = outcome
            else:
                prompts.append(outcome)
    errors = actor.cluster.merge(local_errors)
    with actor.cluster.sync_errors():
        for row, error in errors.items():
            bad_rows.add(source, row, error, tried=row + 1)
    temperature = actor.config.rollout.temperature if samples else 0.0
    groups = actor.generate(prompts, samples or 1, temperature, f"eval {source.name}", starts_scoring=True)
    actor.score(groups)
    return {group.key: group.view() for group in groups}
