"""Trains one cold start on BCCD's white cells, and goes on from it with RL and with supervised training.

python benchmarks/learning/boxes.py --data FOLDER    # FOLDER holds voc_bccd
python benchmarks/learning/boxes.py --data FOLDER --tune stages.3.train.steps=20   # on the tuning split, with overrides
"""

import argparse
import math
import shutil
from pathlib import Path
from statistics import median

import yaml

import mmrl
import white_cells  # noqa: F401, since it registers the recipe
from figures import Evaluations, Metric, best_constant, gain_interval, print_table
from mmrl.config.stages import stages_of
from rows import refuse_shared_media

IOU = Metric("iou", "Mean IoU")
CLOSE = Metric("acc@0.5", "IoU of 0.5 or more")
RISING = {0: 0.3, 0.33: 0.5, 0.67: 0.65}  # V-Triune's starts at 0.85, which this model almost never reaches
COLUMNS = "Model", "Steps", "Minutes", IOU.title, CLOSE.title, "RL's mean IoU minus this row's (95% interval)"


class Branches:
    """Trains runs that differ only in their last stage, each in a copy of the cold start's folder."""

    def __init__(self, config, output):
        self.config = config
        self.output = output
        self.features = None
        self.evaluations, self.seconds = self._train("cold-start", config.stages[:-1])
        self.last_step = max(self.evaluations)

    def branch(self, name, stage):
        """Returns the held-out answers after this stage, and the seconds that each of its steps took."""
        shutil.copytree(self.output / "cold-start", self.output / name)
        evaluations, seconds = self._train(name, [*self.config.stages[:-1], stage])
        return evaluations[max(evaluations)], seconds[self.last_step :]

    def _train(self, name, stages):
        evaluations = Evaluations()
        config = self.config.model_copy(update={"stages": stages, "output": self.output / name})
        trainer = mmrl.Trainer(config, [evaluations])
        # Encoding the photos again would take most of a branch's time, and leave supervised training fewer steps.
        policy = trainer._actor.policy
        if self.features is not None:
            policy._cache = self.features
        self.features = policy._cache
        trainer.train()
        return evaluations.by_step, [metrics["time/step"] for metrics in trainer.metrics if "time/step" in metrics]


def config_of(data, tune, overrides):
    values = yaml.safe_load(Path(__file__).with_name("white_cells.yaml").read_text())
    if tune:
        values["data"]["eval"][0]["recipe"]["part"] = "tune"
    for section in values, *values["stages"]:
        for sources in section.get("data", {}).values():
            sources[0]["recipe"]["root"] = str(data.resolve())
    return mmrl.load_config(values, overrides)


def compare(config, output):
    """Returns each model's held-out answers and the seconds of its own steps, by its title."""
    branches = Branches(config, output)
    *_, shown, rl = config.stages
    rewarded = branches.branch("rl", rl)
    rising = branches.branch("rising", rl.model_copy(update={"tasks": {"grounding": {"iou_threshold": RISING}}}))

    # Supervised training gets as many steps as fit into RL's time, and the same decay of its learning rate.
    seconds_per_step = median(branches.seconds[stages_of(config)[-2].start :])
    steps = math.ceil(sum(rewarded[1]) / seconds_per_step)
    continued = shown.model_copy(update={"name": "sft", "train": shown.train | {"steps": steps, "schedule": "linear"}})
    return {
        "Base": (branches.evaluations[0], []),
        "Cold start": (branches.evaluations[branches.last_step], branches.seconds),
        "Then supervised, on rounded boxes": branches.branch("sft", continued),
        "Then supervised, on exact boxes": branches.branch("sft-exact", continued.model_copy(update={"data": {}})),
        "Then RL with a rising threshold": rising,
        "Then RL": rewarded,
    }


def table_of(results):
    rewarded, _ = results["Then RL"]
    constants = [f"{best_constant(rewarded, metric):.3f}" for metric in (IOU, CLOSE)]
    table = [COLUMNS, ("The best constant box", "", "", *constants, "")]
    for title, (groups, seconds) in results.items():
        difference = ""
        if groups is not rewarded:
            low, high = gain_interval(groups, rewarded, IOU)
            difference = f"{IOU(rewarded) - IOU(groups):+.3f} ({low:.3f} to {high:.3f})"
        cost = (str(len(seconds)), f"{sum(seconds) / 60:.1f}") if seconds else ("", "")
        table.append((title, *cost, f"{IOU(groups):.3f}", f"{CLOSE(groups):.3f}", difference))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, metavar="FOLDER", required=True)
    parser.add_argument("--tune", action="store_true", help="evaluate on the tuning split")
    parser.add_argument("--output", type=Path, default=Path("runs/boxes"))
    options = parser.parse_intermixed_args()
    if options.output.exists():
        parser.error(f"{options.output} exists, and a resumed run cannot be timed; remove it, or give another --output")
    config = config_of(options.data, options.tune, options.overrides)
    refuse_shared_media(config)
    print_table(table_of(compare(config, options.output.resolve())))


if __name__ == "__main__":
    try:
        main()
    except mmrl.UserError as error:
        raise SystemExit(f"error: {error}") from None
