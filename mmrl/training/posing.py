"""From a row to what the model reads. Media is decoded and encoded here, once for a whole group."""

from dataclasses import dataclass, replace
from random import Random

from mmrl.config.schema import Config
from mmrl.data.images import load_image
from mmrl.data.source import Problem
from mmrl.data.video import read_clip
from mmrl.errors import UserError, located
from mmrl.group import Context
from mmrl.models.family import EncodedPrompt, Family
from mmrl.sample import Sample
from mmrl.scoring.conversation import compose


@dataclass(frozen=True)
class Posed:
    sample: Sample
    context: Context
    prompt: EncodedPrompt


def pose(problem: Problem, family: Family, config: Config, rng: Random, progress: float, training: bool) -> Posed:
    with located(problem.place):
        sample = replace(problem.sample, images=[load_image(image) for image in problem.sample.images])
        prepared = problem.task.prepare(sample, rng)
        if prepared is not sample:
            identity = {"id": sample.id, "task": sample.task, "source": sample.source}
            sample = replace(prepared, images=[load_image(image) for image in prepared.images], **identity)  # type: ignore[arg-type]
        clips = [read_clip(video, config.model.video) for video in sample.videos]
        context = Context(problem.options, progress, training, family.frames(sample.images, clips))
        prompt = family.encode(compose(problem.task, sample, context, rng), sample.images, clips)
        if len(prompt) > (limit := prompt_limit(family, config)):
            raise UserError(
                f"the prompt has {len(prompt)} tokens and the limit is {limit}; lower model.max_pixels or "
                "model.video.max_frames, or raise data.max_prompt_tokens"
            )
    return Posed(sample, context, prompt)


def prompt_limit(family: Family, config: Config) -> int:
    context = getattr(family.architecture.get_text_config(), "max_position_embeddings", None) or 1 << 30
    if context <= config.rollout.max_new_tokens:
        raise UserError(
            f"rollout.max_new_tokens leaves no room for a prompt in this model's {context} tokens; lower it"
        )
    return int(config.data.max_prompt_tokens or context - config.rollout.max_new_tokens)
