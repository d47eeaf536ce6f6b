"""Gives each sample its task and its options."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmrl.config.validation import validate
from mmrl.core.errors import UserError
from mmrl.core.group import Context
from mmrl.core.registry import TASKS
from mmrl.core.sample import Sample
from mmrl.core.task import Task, makes_problems


@dataclass(frozen=True)
class Problem:
    sample: Sample
    task: Task
    options: Any
    verifiable: bool = True  # false for a row that has no label, and is allowed none


class Router:
    """Holds the one instance of each task in a run. Options come from the row, then the source, then `tasks`."""

    def __init__(self, options: Mapping[str, Mapping[str, Any]]) -> None:
        self._options = options
        self.tasks: dict[str, Task] = {}

    def with_options(self, options: Mapping[str, Mapping[str, Any]]) -> "Router":
        """For the same instances."""
        router = Router(options)
        router.tasks = self.tasks
        return router

    def route(self, sample: Sample, source_options: Mapping[str, Any], needs_label: bool = True) -> Problem:
        if not sample.task:
            raise UserError("no task is named; set `task` in the row or in its source")
        task = self.task(sample.task)
        given = {**self._options.get(sample.task, {}), **source_options, **sample.verifier}
        options = validate(task.Options, given, f"{sample.task} option")
        makes_labels = makes_problems(task)
        if verifiable := needs_label or sample.labelled or makes_labels:
            check_label(task, sample, Context(options))
        return Problem(replace(sample, verifier=given), task, options, verifiable)

    def task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = TASKS.get(name)()
        return self.tasks[name]

    def states(self) -> dict[str, Any]:
        """Copies, of the tasks that have one."""
        states = {}
        for name, task in self.tasks.items():
            if (state := task.state()) is not None:
                try:
                    states[name] = json.loads(json.dumps(state))
                except (TypeError, ValueError) as error:
                    raise UserError(f"task {name}: `state` must give JSON values, but {error}") from None
        return states

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            self.task(name).restore(copy.deepcopy(state))


def check_label(task: Task, sample: Sample, context: Context) -> None:
    try:
        task.check(sample, context)
    except ValueError as error:
        raise UserError(str(error)) from None
