"""Evaluation on held-out sources."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from mmrl.config.algorithm import AlgorithmConfig
from mmrl.config.loading import ConfigLike, load_config
from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.core.group import Group
from mmrl.core.oom import oom_hint
from mmrl.data.bad_rows import BadRows
from mmrl.data.routing import Router
from mmrl.data.source import Source, open_sources
from mmrl.distributed.cluster import Cluster, join
from mmrl.models.loading import load_family
from mmrl.reporting.notebook import Metrics
from mmrl.rollout.actor import Actor
from mmrl.rollout.loader import sweep
from mmrl.run.checkpoints import Checkpoint
from mmrl.run.folder import RunFolder
from mmrl.scoring.evaluation_metrics import evaluation_metrics, pass_at_k_metrics

_PROMPTS_AT_ONCE = 32  # bounds the decoded media in memory


def evaluate(config: ConfigLike, pass_at: Sequence[int] = (), samples: int | None = None) -> dict[str, float]:
    """Evaluates the latest checkpoint in the config's `output`, or the model itself if there is none.

    Metrics come from greedy answers, each with the bounds of a 95% interval under `/low` and `/high`. For `pass_at`,
    each row is also sampled `samples` times, by default the largest k. Predictions are saved in `output`.
    """
    samples = samples or max(pass_at, default=0)
    if not all(1 <= k <= samples for k in pass_at) or (samples and not pass_at):
        raise UserError("pass@k needs each k to be from 1 to the number of samples, as in --pass-at 4 --samples 8")
    config = stages_of(load_config(config))[-1].config
    cluster = join(config.distributed.timeout)
    router, bad_rows = Router(config.tasks), BadRows(config.data.max_bad_share)
    _, sources = open_sources(config, router, train=False)
    if not sources:
        raise UserError("data.eval: there is nothing to evaluate; add a source, or a `holdout` to one in data.train")
    bad_rows.look_over(sources)
    actor, step = current_actor(config, router, cluster)
    files = {"predictions": predict(actor, sources, bad_rows)}
    if samples:
        files["samples"] = predict(actor, sources, bad_rows, samples=samples)
    metrics = {}
    if cluster.is_main:
        metrics = evaluation_metrics(files["predictions"], actor.tasks, task_intervals=True)
        metrics |= pass_at_k_metrics(files["samples"], pass_at) if samples else {}
        metrics |= bad_rows.metrics("eval", sources)
        notice(f"Predictions are in {RunFolder(config).save_evaluation(step, metrics, files)}.")
    return Metrics(cluster.broadcast(metrics))


def current_actor(config: Config, router: Router, cluster: Cluster) -> tuple[Actor, int]:
    """With the weights and task states of the run's latest checkpoint, if there is one, and that checkpoint's step."""
    assert config.output
    if checkpoint := cluster.broadcast(Checkpoint.latest(config.output)):
        checkpoint.refuse_changes(config, ["model.name", "model.lora", "model.train_vision"])
    without_reference = config.model_copy(update={"algorithm": AlgorithmConfig()})
    with oom_hint("loading"):
        actor = Actor(without_reference, load_family(config.model), router, cluster, zero=None)
    if checkpoint is None:
        notice(f"Using {config.model.name} as it is, since {config.output} has no checkpoint.")
        return actor, 0
    notice(f"Using {checkpoint.folder}.")
    actor.policy.load(checkpoint.tensors("weights"))
    router.restore({name: state for name, state in checkpoint.state.tasks[0].items() if name in router.tasks})
    return actor, checkpoint.step


def predict(
    actor: Actor,
    sources: Sequence[Source],
    bad_rows: BadRows,
    after_batch: Callable[[int], None] = lambda _: None,
    watch: Callable[[Source, Mapping[int, Group]], None] = lambda *_: None,
    samples: int = 0,
) -> list[Group]:
    """All ranks' groups, in the order of the rows. `watch` gets this rank's batches with the media that was shown."""
    groups: list[Group] = []
    for source in sources:
        for batch in predictions(actor, source, bad_rows, samples):
            watch(source, batch)
            for index, group in batch.items():
                # Decoded images would fill the memory, so the row's own paths or bytes take their place.
                group.sample = replace(group.sample, images=source.sample(index).images)
            pooled = actor.pooled(batch, with_media=lambda _: True)
            groups += pooled.values()
            after_batch(len(pooled))
    return groups


def predictions(actor: Actor, source: Source, bad_rows: BadRows, samples: int) -> Iterator[dict[int, Group]]:
    """This rank's usable rows, in batches: one greedy completion each, or `samples` at the rollout's temperature."""
    cluster, temperature = actor.cluster, actor.config.rollout.temperature if samples else 0.0
    rows = sweep(source, range(cluster.rank, len(source), cluster.size), actor.family, actor.config)
    for _ in range(0, len(source), _PROMPTS_AT_ONCE * cluster.size):
        batch = dict(islice(rows, _PROMPTS_AT_ONCE))
        errors = cluster.merge({index: each for index, each in batch.items() if isinstance(each, UserError)})
        with cluster.sync_errors():
            for index, error in errors.items():
                bad_rows.add(source, index, error, tried=index + 1)
        posed = {index: each for index, each in batch.items() if not isinstance(each, UserError)}
        yield actor.score(posed, actor.start(posed, samples or 1, temperature, f"eval {source.name}")())
