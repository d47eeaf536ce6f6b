"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import json
import sys
from typing import Annotated

import typer

from mmrl.config.loading import load_config
from mmrl.errors import UserError
from mmrl.reporting.console import notice, printable

app = typer.Typer(
    help="Reinforcement learning on verifiable rewards for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or a shipped config's name such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For example train.steps=10.")]


@app.command()
def train(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model. Run it again to resume."""
    settings = load_config(config, overrides or [])
    from mmrl.training.trainer import train

    train(settings)


@app.command("eval")
def evaluate(
    config: ConfigArgument,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Evaluate the run's latest checkpoint, or the model itself if there is none."""
    settings = load_config(config, overrides or [])
    from mmrl.training.evaluation import evaluate

    metrics = evaluate(settings)
    print(json.dumps(metrics) if as_json else printable("\n".join(f"{k}  {v:.4f}" for k, v in metrics.items())))


@app.command()
def doctor() -> None:
    """Say what this machine will use, and why."""
    from mmrl.cli.doctor import diagnose

    for topic, finding in diagnose():
        print(f"{topic:<13}{printable(finding)}")


def main() -> None:
    try:
        app(prog_name="mmrl")
    except UserError as error:
        notice(f"error: {error}")
        sys.exit(2)
