"""From a row to what the model reads, once for a whole group."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

from mmrl.algorithms.demonstration import demonstration, target_completion
from mmrl.config.schema import Config
from mmrl.core.errors import UserError, located
from mmrl.core.group import Context
from mmrl.core.sample import Message, Sample
from mmrl.core.task import Task
from mmrl.core.video import Clip
from mmrl.data.clips import read_clip
from mmrl.data.images import load_image
from mmrl.data.prefetch import Decoded
from mmrl.data.routing import check_label
from mmrl.inference.sampling import Sampled
from mmrl.models.family import EncodedPrompt, Family, opens_thinking
from mmrl.rollout.conversation import compose


@dataclass(frozen=True)
class Posed:
    sample: Sample
    context: Context
    prompt: EncodedPrompt
    verifiable: bool = True
    given: Sampled | None = None  # what supervised learning imitates, or a failed group is shown
    shuffled: EncodedPrompt | None = None  # with its videos' frames out of order


def pose(decoded: Decoded, family: Family, config: Config, rng: Random, progress: float, training: bool) -> Posed:
    return start_posing(decoded, family, config, rng, progress, training, workers=None)()


def start_posing(
    decoded: Decoded,
    family: Family,
    config: Config,
    rng: Random,
    progress: float,
    training: bool,
    workers: Executor | None,
) -> Callable[[], Posed]:
    """Runs the task's hooks, and gives the prompt to the workers to tokenise. Returns a function that waits for it."""
    task = decoded.problem.task
    verifiable = decoded.problem.verifiable
    with located(decoded.problem.sample.origin):
        sample = _prepared(decoded, rng)
        # The workers resized the row's own media, which is of no use if the task has made others.
        resized = decoded.resized if sample is decoded.problem.sample else None
        decoded_images = list(sample.images)
        if resized is None:
            clips = [read_clip(video, config) for video in sample.videos]
            frames = family.frames(sample.images, clips)
        else:
            clips = resized.clips
            frames = decoded.frames
        context = Context(decoded.problem.options, progress, training, frames)
        messages = _messages(task, sample, context, verifiable, rng)
        if resized is None:
            media = family.resize(sample.images, clips)
        elif _were_touched(sample.images, decoded_images):
            media = replace(resized, images=family.resize(sample.images, clips).images)
        else:
            media = resized
        given_text = _given_text(task, sample, context, family, messages, config, rng) if training else None
    encode = partial(family.encode_resized, messages, media)
    wait_for_prompt = workers.submit(encode).result if workers else encode

    def finish() -> Posed:
        with located(sample.origin):
            prompt = wait_for_prompt()
            _check_length(prompt, family, config)
            posed = Posed(sample, context, prompt, verifiable)
            if given_text is not None:
                posed = replace(posed, given=_given(given_text, prompt, family))
            if training and config.algorithm.temporal and media.clips:
                shuffled = replace(media, clips=[_shuffled(clip, rng) for clip in media.clips])
                posed = replace(posed, shuffled=family.encode_resized(messages, shuffled))
        return posed

    return finish


def _prepared(decoded: Decoded, rng: Random) -> Sample:
    sample = decoded.problem.sample
    made = decoded.problem.task.prepare(sample, rng)
    if made is sample:
        return sample
    kept = {name: getattr(sample, name) for name in ("id", "task", "source", "origin", "verifier")}
    return replace(made, images=[load_image(image) for image in made.images], **kept)


def _messages(task: Task, sample: Sample, context: Context, verifiable: bool, rng: Random) -> list[Message]:
    if verifiable:
        check_label(task, sample, context)
    try:
        return compose(task, sample, context, rng)
    except ValueError as error:
        if verifiable:
            raise
        raise UserError(f"task {sample.task} cannot write the prompt of a row without an `answer`: {error}") from None


def _were_touched(images: Sequence[Any], decoded_images: Sequence[Any]) -> bool:
    """Tells whether a hook may have drawn on an image or swapped one, so that the resized copies are out of date."""
    if list(map(id, images)) != list(map(id, decoded_images)):
        return True
    return any(image.is_loaded for image in images)


def _check_length(prompt: EncodedPrompt, family: Family, config: Config) -> None:
    limit = prompt_limit(family, config)
    if len(prompt) > limit:
        raise UserError(
            f"the prompt has {len(prompt)} tokens and the limit is {limit}; lower model.max_pixels or "
            "model.video.max_frames, or raise data.max_prompt_tokens"
        )


def _given_text(
    task: Task, sample: Sample, context: Context, family: Family, messages: list[Message], config: Config, rng: Random
) -> str | None:
    """Returns the completion that a cold start imitates, or that a group with no right answer is shown."""
    settings = config.algorithm
    if not settings.supervised and not (settings.inject_target and sample.labelled):
        return None
    think_opened = opens_thinking(family.chat_text(messages))
    if settings.supervised:
        return demonstration(task, sample, context, think_opened, settings.thought_dropout, rng)
    return target_completion(task, sample, context, think_opened)


def _given(text: str, prompt: EncodedPrompt, family: Family) -> Sampled:
    ids = tuple(family.encode_reply(text))
    if len(prompt) + len(ids) > (context := _context_length(family)):
        raise UserError(
            f"prompt and completion have {len(prompt) + len(ids)} tokens and the model takes {context}; shorten one"
        )
    return Sampled(ids, (0.0,) * len(ids), (True,) * len(ids), truncated=False, origin="given")


def _shuffled(clip: Clip, rng: Random) -> Clip:
    order = list(range(len(clip.frames)))
    while len(order) > 1 and order == sorted(order):
        rng.shuffle(order)
    return replace(clip, frames=[clip.frames[each] for each in order])


def _context_length(family: Family) -> int:
    return getattr(family.architecture.get_text_config(), "max_position_embeddings", None) or 1 << 30


def prompt_limit(family: Family, config: Config) -> int:
    context = _context_length(family)
    if context <= config.rollout.max_new_tokens:
        raise UserError(
            f"rollout.max_new_tokens leaves no room for a prompt in this model's {context} tokens; lower it"
        )
    return int(config.data.max_prompt_tokens or context - config.rollout.max_new_tokens)
