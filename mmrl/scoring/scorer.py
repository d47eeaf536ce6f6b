"""Turns completions into rewards."""

import asyncio
import inspect
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pickle import PicklingError
from typing import Any

from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.core.group import Completion, Group, Score
from mmrl.core.task import Task, timeout_for
from mmrl.core.worker import Worker
from mmrl_rewards import extract_answer, has_thinking_format

# A run stops when the verifier fails on most completions in this many of a task's latest groups.
_FAILED_GROUPS, _LATEST_GROUPS = 8, 16


class Scorer:
    def __init__(self, tasks: Mapping[str, Task], stop_on_errors: bool = True) -> None:
        self._tasks, self._stop_on_errors = tasks, stop_on_errors
        self._latest: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_LATEST_GROUPS))
        self._worker = Worker()
        self._reported: set[tuple[str, str]] = set()

    def score(self, groups: Sequence[Group], think_opened: Sequence[bool | None]) -> None:
        """Fills in each completion's answer and scores."""
        jobs = []
        for group, opened in zip(groups, think_opened, strict=True):
            for completion in group.completions:
                completion.answer = extract_answer(completion.text, opened)
                jobs.append((group, completion, opened))
        outcomes = _settle([self._verify(group, completion) for group, completion, _ in jobs])
        for (group, completion, opened), outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, UserError):
                raise UserError(f"{group.sample.origin or 'the sample'}: {outcome}")
            _record(completion, outcome, group.context.options, opened)
        for group in groups:
            self._watch_errors(group)

    def compare(self, groups: Sequence[Group]) -> list[Group]:
        """Lets each task's `score_batch` see all of its groups."""
        result = list(groups)
        for name in dict.fromkeys(group.sample.task for group in groups):
            numbers = [number for number, group in enumerate(groups) if group.sample.task == name]
            shape = [(groups[number].sample.id, len(groups[number].completions)) for number in numbers]
            scored = self._tasks[name].score_batch([groups[number] for number in numbers])
            if [(group.sample.id, len(group.completions)) for group in scored or []] != shape:
                raise UserError(
                    f"task {name}: score_batch must return the groups that it was given, whole and in order"
                )
            if not all(math.isfinite(reward) for group in scored for reward in group.rewards):
                raise UserError(f"task {name}: score_batch gave a reward that is not a finite number")
            for number, group in zip(numbers, scored, strict=True):
                result[number] = group
        return result

    def _verify(self, group: Group, completion: Completion) -> Any:
        if completion.answer is None:
            return Score(0.0, parsed=False)
        task, context = self._tasks[group.sample.task], replace(group.context, completion=completion)
        timeout = timeout_for(task, group.sample, context.options)
        try:
            if timeout is None:
                return task.verify(completion.answer, group.sample, context)
            return self._worker.call(timeout, task.verify, completion.answer, group.sample, context)
        except PicklingError as error:
            name = type(task).__name__
            return UserError(
                f"{name} has a timeout, so it is copied to another process, but {error}; make that in verify"
            )
        except Exception as error:
            return error

    def _watch_errors(self, group: Group) -> None:
        name = group.sample.task
        errors = [completion.error for completion in group.completions if completion.error]
        answered = sum(completion.answer is not None for completion in group.completions)
        if answered:
            self._latest[name].append(len(errors) > answered / 2)
        if not errors:
            return
        failure = f"failed on row {group.sample.id} of {group.sample.source} with {errors[0]}"
        if self._stop_on_errors and sum(self._latest[name]) >= _FAILED_GROUPS:
            raise UserError(f"the verifier of task {name} keeps failing; mend it or the rows. It last {failure}")
        if (kind := (name, errors[0].partition(":")[0])) not in self._reported:
            self._reported.add(kind)
            consequence = "Such completions score 0 and count as verifier_errors."
            notice(f"The verifier of task {name} {failure}. {consequence}", from_any_rank=True)


def _settle(outcomes: list[Any]) -> list[Any]:
    """Awaits the asynchronous verifiers together."""

    async def settle(outcome: Awaitable[Any]) -> Any:
        return await outcome if inspect.isawaitable(outcome) else outcome

    async def settle_all() -> list[Any]:
        return await asyncio.gather(*map(settle, outcomes), return_exceptions=True)

    if not any(map(inspect.isawaitable, outcomes)):
        return outcomes
    with ThreadPoolExecutor(1) as pool:  # a notebook's own thread already runs a loop
        return pool.submit(asyncio.run, settle_all()).result()


def _record(completion: Completion, outcome: Any, options: Task.Options, think_opened: bool | None) -> None:
    try:
        score = _as_score(outcome)
    except Exception as error:
        completion.error = f"{type(error).__name__}: {error}"
        return
    completion.accuracy, completion.parts = score.accuracy, dict(score.parts)
    completion.parsed = score.parsed and (bool(completion.answer) or score.accuracy > 0)
    well_formed = not options.thinking or has_thinking_format(completion.text, think_opened)
    completion.format = float(completion.parsed and well_formed)
    earned = options.accuracy_weight * completion.accuracy + options.format_weight * completion.format
    completion.reward = earned / (options.accuracy_weight + options.format_weight)


def _as_score(outcome: Any) -> Score:
    if isinstance(outcome, BaseException):
        raise outcome
    score = outcome if isinstance(outcome, Score) else Score(outcome)
    if not hasattr(score.accuracy, "__float__") or not 0 <= score.accuracy <= 1:
        raise ValueError(f"verify must return a Score or a number from 0 to 1, not {score.accuracy!r}")
    parts = {name: float(value) for name, value in score.parts.items()}
    if not all(map(math.isfinite, parts.values())):
        raise ValueError(f"the parts of a Score must be finite, not {parts}")
    return Score(float(score.accuracy), parts, bool(score.parsed))
