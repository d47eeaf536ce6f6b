"""`mmrl check`: every row goes the way that it would in training, up to the model's weights."""

from collections import defaultdict
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import printable
from mmrl.core.errors import UserError, install_command, is_installed
from mmrl.core.group import Completion, Group
from mmrl.core.sample import media_of
from mmrl.core.task import makes_problems
from mmrl.data.holdout import content_digest
from mmrl.data.routing import Router
from mmrl.data.source import Source, open_sources
from mmrl.distributed.launch import process_count
from mmrl.inference.backends import pick_backend
from mmrl.learner.memory_estimate import estimate_memory
from mmrl.learner.zero_settings import deepspeed_settings, zero_stage
from mmrl.models.family import SharingFamily
from mmrl.models.loading import load_family
from mmrl.reporting.contact_sheet import card, save_sheet
from mmrl.rollout.loader import sweep
from mmrl.rollout.prompts import Posed, prompt_limit
from mmrl.scoring.scorer import Scorer
from mmrl_rewards import extract_answer

_CARDS_PER_SOURCE = 8
_SHARED_MEDIA_SHOWN = 10


@dataclass
class _Findings:
    bad: int = 0
    prompt_tokens: list[int] = field(default_factory=list)
    target_tokens: list[int] = field(default_factory=list)


def check_stages(config: Config, limit: int | None, gpus: int | None) -> None:
    """Prints its findings, and raises UserError unless every row is usable."""
    bad = 0
    for stage in stages_of(config):
        if stage.name:
            _say(f"Stage {stage.name}")
        bad += _Checker(stage.config, limit, gpus).run(f"check-{stage.name}.png" if stage.name else "check.png")
    if bad:
        raise UserError(f"{bad:,} row(s) cannot be used; each is listed above with its mend")
    _say("Every row that was checked is usable.")


class _Checker:
    def __init__(self, config: Config, limit: int | None, gpus: int | None) -> None:
        self._gpus = gpus or config.distributed.processes or process_count(None)
        self._config, self._limit, self._router = config, limit, Router(config.tasks)
        self._scorer = Scorer(self._router.tasks, stop_on_errors=False)
        self._media: dict[str, dict[Any, str]] = defaultdict(dict)  # by side: each content's first row
        self._cards: list[Image.Image] = []
        self._training, self._evaluation = open_sources(config, self._router)
        self._family = load_family(config.model)
        prompt_limit(self._family, config)

    def run(self, picture: str) -> int:
        """The number of bad rows."""
        bad = longest = 0
        for side, sources in [("train", self._training), ("eval", self._evaluation)]:
            for source in sources:
                findings = self._check_source(side, source)
                self._summarise(side, source, findings)
                bad, longest = bad + findings.bad, max([longest, *findings.prompt_tokens])
        self._estimate_memory(longest)
        self._report_shared_media()
        if self._cards and self._config.output:
            save_sheet(self._cards, sheet := self._config.output / picture)
            _say(f"What the model will see is in {sheet}. Labels are drawn in green.")
        return bad

    def _check_source(self, side: str, source: Source) -> _Findings:
        findings = _Findings()

        def report(problem: str) -> None:
            findings.bad += 1
            _say(problem)

        rows = range(min(len(source), self._limit or len(source)))
        stride = max(1, len(rows) // _CARDS_PER_SOURCE)
        for index, posed in sweep(source, rows, self._family, self._config, training=True):
            if isinstance(posed, UserError):
                report(str(posed))
                continue
            try:
                target = self._checked_target(posed)
            except UserError as error:
                report(f"{posed.sample.origin}: {error}")
                continue
            findings.prompt_tokens.append(len(posed.prompt))
            if target is not None:
                findings.target_tokens.append(len(self._family.tokenizer.encode(target, add_special_tokens=False)))
            original = source.sample(index)
            for media in media_of(original):
                self._media[side].setdefault(content_digest(media), original.origin)
            if index % stride == 0 and index // stride < _CARDS_PER_SOURCE:
                self._cards.append(self._card(f"{side}: {source.name}", posed, target))
        return findings

    def _checked_target(self, posed: Posed) -> str | None:
        if not posed.sample.labelled:
            return None
        completion = Completion(self._router.tasks[posed.sample.task].target(posed.sample, posed.context))
        self._scorer.score([Group(posed.sample, posed.context, [completion])], [False])
        if completion.accuracy < 1 - 1e-9:
            outcome = f"raises {completion.error}" if completion.error else f"scores {completion.accuracy:.3g}, not 1"
            raise UserError(
                f"its own target {completion.text[:80]!r} {outcome}; mend the label, or the task's `target`"
            )
        return completion.text

    def _card(self, title: str, posed: Posed, target: str | None) -> Image.Image:
        sample, pictures = posed.sample, posed.prompt.pictures[:: len(posed.prompt.pictures) // 17 + 1]
        answer = target and extract_answer(target)
        task = self._router.tasks[sample.task]
        try:
            drawn = answer and task.draw(sample, answer, posed.context)
        except Exception as error:
            _say(f"warning: {sample.origin} cannot be drawn by task {sample.task} ({type(error).__name__}: {error})")
            drawn = None
        if isinstance(drawn, Image.Image):
            if sample.videos or makes_problems(task):  # it may show the solution, not the problem
                pictures = [*pictures, drawn]
            else:
                pictures = [drawn.resize(pictures[0].size) if len(pictures) == 1 else drawn]
        sizes = ", ".join(dict.fromkeys(f"{each.width} x {each.height}" for each in posed.prompt.pictures))
        question = sample.messages[-1].content if sample.messages else sample.question
        captions = f"{title}, {sample.id}"[:48], sizes[:48], question and f"Q: {question}", target and f"A: {target}"
        return card(pictures, list(filter(None, captions)))

    def _summarise(self, side: str, source: Source, findings: _Findings) -> None:
        checked = findings.bad + len(findings.prompt_tokens)
        counts = f"{len(source):,} rows" + (f", {checked:,} checked" if checked < len(source) else "")
        _say(f"{side} {source.name}: {counts}, {checked - findings.bad:,} usable, {findings.bad:,} bad")
        for name, lengths in [("prompt", findings.prompt_tokens), ("target", findings.target_tokens)]:
            if lengths:
                least, median, high, most = np.percentile(lengths, [0, 50, 95, 100])
                _say(f"  {name} tokens: min {least:.0f}, median {median:.0f}, 95% {high:.0f}, max {most:.0f}")
        if over := sum(length > self._config.rollout.max_new_tokens for length in findings.target_tokens):
            _say(
                f"  warning: {over:,} target(s) are longer than rollout.max_new_tokens, so no completion can reach them"
            )

    def _estimate_memory(self, prompt_tokens: int) -> None:
        config, gpus = self._config, self._gpus
        stage = zero_stage(config, gpus, isinstance(self._family, SharingFamily))
        if stage:
            deepspeed_settings(config, stage, config.model.dtype != "float32")
        backend = pick_backend(config, self._family, on_a_gpu=True)
        for package, is_needed in {"deepspeed": stage, "vllm": backend == "vllm"}.items():
            if is_needed and not is_installed(package):
                _say(f"warning: training needs {package}, which is not installed here: {install_command(package)}")
        found = estimate_memory(config, self._family, gpus, stage, prompt_tokens, backend)
        peak, *parts = (f"{size / 2**30:.1f}" for size in (found.peak, *astuple(found)))
        setup = f"each of {gpus} GPUs" if gpus > 1 else "one GPU"
        _say(f"A rough estimate of the memory on {setup}{f' under ZeRO-{stage}' * bool(stage)}: {peak} GiB")
        _say("  weights {}, optimiser {}, and the larger of training {} and rollout {}".format(*parts))
        if backend == "vllm":
            share = config.rollout.vllm.share(colocated=True)
            card = max(found.peak, (found.weights + found.optimizer) / (1 - share), found.rollout / share) / 2**30
            _say(f"  with rollout.vllm.gpu_memory={share:g} for vLLM and its cache, a card needs over {card:.1f} GiB")

    def _report_shared_media(self) -> None:
        shared = [
            (self._media["train"][key], row) for key, row in self._media["eval"].items() if key in self._media["train"]
        ]
        if shared:
            _say(
                f"warning: {len(shared):,} media file(s) are shared by train and eval; a source's `holdout` avoids that"
            )
        for trained, evaluated in shared[:_SHARED_MEDIA_SHOWN]:
            _say(f"  {trained} and {evaluated}")


def _say(text: str) -> None:
    print(printable(text), flush=True)
