"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import importlib.metadata
import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from mmrl.config.loading import load_config
from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import notice, printable
from mmrl.core.errors import Interrupted, UserError, exit_status
from mmrl.core.hosts import is_loopback
from mmrl.distributed.environment import placement
from mmrl.distributed.launch import spread

app = typer.Typer(
    help="Reinforcement learning on verifiable rewards for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or a shipped config's name such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For example train.steps=10.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="A .jsonl, .json or .parquet file.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"mmrl {importlib.metadata.version('mmrl')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def train(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model, on every GPU of this machine. Run it again to resume."""
    settings = load_config(config, overrides or [])
    with _on_every_gpu(settings):
        from mmrl.trainer import train

        train(settings)


@app.command("eval")
def evaluate(
    config: ConfigArgument,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    pass_at: Annotated[list[int] | None, typer.Option(metavar="K", help="Also report pass@K. May be repeated.")] = None,
    samples: Annotated[int | None, typer.Option(help="Samples per row for pass@K; by default the largest K.")] = None,
) -> None:
    """Evaluate the run's latest checkpoint, or the model itself if there is none."""
    settings = load_config(config, overrides or [])
    with _on_every_gpu(settings):
        from mmrl.evaluation import evaluate
        from mmrl.run.folder import finite
        from mmrl.scoring.evaluation_metrics import as_table

        with redirect_stdout(sys.stderr):  # whatever a plugin prints must not spoil the result
            metrics = evaluate(settings, pass_at or [], samples)
        if placement().rank == 0:
            print(json.dumps(finite(metrics)) if as_json else printable(as_table(metrics)))


@app.command()
def serve(
    config: ConfigArgument,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default rollout.server.url's.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="By default one for each GPU.")] = None,
) -> None:
    """Run vLLM on this machine's GPUs, for a trainer that has `rollout.backend: server`."""
    settings = load_config(config, overrides or [])
    spread(processes, loopback=is_loopback(host))
    from mmrl.distributed.cluster import failing_together
    from mmrl.inference.vllm.server import Server

    with failing_together():
        Server(settings, host, urlsplit(settings.rollout.server.url).port or 0 if port is None else port).run()


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    step: Annotated[str, typer.Option(help="A checkpoint's step, `last` or `best`.")] = "last",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's adapter, not the merged model.")
    ] = False,
    dtype: Annotated[Precision | None, typer.Option(help="By default the one that the run computed in.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Write a plain transformers model, with its processor and a model card."""
    from mmrl.cli.export import export_run

    export_run(run, output, step, adapter, dtype, force)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run folder, or several to overlay.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default in the first RUN.")] = None,
) -> None:
    """Write one HTML file with a run's curves and answers. The run may still be going."""
    from mmrl.reporting.report import write_report

    print(printable(f"Wrote {write_report(runs, output)}."))


class Coordinates(StrEnum):
    pixel = "pixel"
    norm1000 = "norm1000"


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="Rows that have a `completion`.")],
    coords: Annotated[Coordinates, typer.Option(help="How the completions write coordinates.")] = Coordinates.pixel,
    config: Annotated[str | None, typer.Option(help="Take plugins and task options from this config.")] = None,
    progress: Annotated[float, typer.Option(min=0, max=1, help="The share of training done, for schedules.")] = 0.0,
) -> None:
    """Score given completions as training would, and print one JSON line for each."""
    from mmrl.cli.score import print_scores

    raise typer.Exit(print_scores(file, coords is Coordinates.norm1000, config, progress))


@app.command()
def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Check only this many rows of each source.")] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Of all nodes, for the estimate of memory.")] = None,
) -> None:
    """Check a config and all its rows with no weights loaded, and draw what the model will see."""
    settings = load_config(config, overrides or [])
    from mmrl.cli.check import check_stages

    check_stages(settings, limit, gpus)


@app.command()
def data(
    recipe: Annotated[str, typer.Argument(help="For example coco; `mmrl list recipes` shows them.")],
    output: Output,
    settings: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The recipe's.")] = None,
    holdout: Annotated[float, typer.Option(min=0, max=0.99, help="The share of rows for OUTPUT_eval.")] = 0.0,
    seed: Annotated[int, typer.Option(help="Of the hold-out split.")] = 0,
    plugin: Annotated[list[str] | None, typer.Option(help="A file that registers a recipe.")] = None,
    force: Force = False,
) -> None:
    """Write a recipe's rows to a file."""
    from mmrl.cli.data import write_recipe

    write_recipe(recipe, settings or [], output, holdout, seed, plugin or [], force)


@app.command("filter")
def filter_by_difficulty(
    config: ConfigArgument,
    output: Output,
    overrides: Overrides = None,
    least: Annotated[float, typer.Option("--min", min=0, max=1, help="The lowest pass rate kept.")] = 0.01,
    most: Annotated[float, typer.Option("--max", min=0, max=1, help="The highest pass rate kept.")] = 0.99,
    samples: Annotated[int | None, typer.Option(min=1, help="For each row; by default the group size.")] = None,
    best: Annotated[Path | None, typer.Option(help="Also write each row's best right completion here.")] = None,
    force: Force = False,
) -> None:
    """Sample the current model on the training rows, and keep those of middling difficulty."""
    settings = load_config(config, overrides or [])
    from mmrl.cli.filter import filter_rows

    filter_rows(stages_of(settings)[-1].config, output, (least, most), samples, best, force)


@app.command()
def init(
    config: Annotated[str, typer.Argument(help="A shipped config; `mmrl list configs` shows them.")] = "quickstart",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default CONFIG.yaml.")] = None,
    force: Force = False,
) -> None:
    """Copy a shipped config to edit, with the JSON Schema that lets an editor check it."""
    from mmrl.cli.init import copy_config

    file = copy_config(config, output, force)
    print(printable(f"Wrote {file}. Edit it, and then:\n  mmrl check {file}\n  mmrl train {file}"))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config, with the options of the installed tasks and recipes."""
    from mmrl.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))


class Kind(StrEnum):
    tasks = "tasks"
    recipes = "recipes"
    presets = "presets"
    configs = "configs"


@app.command("list")
def list_what_there_is(kind: Annotated[Kind | None, typer.Argument(help="By default all four.")] = None) -> None:
    """Show the tasks, recipes, presets and shipped configs."""
    from mmrl.cli.listing import listing

    print(printable("\n\n".join(map(listing, [kind] if kind else Kind))))


@app.command()
def new_task(name: Annotated[str, typer.Argument(help="For example colour_names.")]) -> None:
    """Write a working task plugin, its test and a config."""
    from mmrl.cli.new_task import write_task

    plugin, test, config = write_task(name)
    print(f"Wrote {plugin}, {test} and {config}. Try them:\n  pytest {test}\n  mmrl train {config}")


@app.command()
def doctor() -> None:
    """Say what this machine will use, and why."""
    from mmrl.cli.doctor import diagnose

    for topic, finding in diagnose():
        print(f"{topic:<13}{printable(finding)}")


@contextmanager
def _on_every_gpu(config: Config) -> Iterator[None]:
    spread(config.distributed.processes, loopback=not config.rollout.server.reaches_out)
    from mmrl.distributed.cluster import failing_together

    with failing_together():
        try:
            yield
        except Interrupted as stop:
            if placement().size > 1:
                raise
            notice(str(stop))
            raise typer.Exit(exit_status(stop)) from None


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # rows may hold what the terminal's encoding lacks
    try:
        app(prog_name="mmrl")
    except UserError as error:
        notice(f"error: {error}")
        sys.exit(2)
