"""From a row to what the model reads, once for a whole group."""

from dataclasses import dataclass, replace
from random import Random

from mmrl.config.schema import Config
from mmrl.data.clips import Clip, read_clip
from mmrl.data.images import load_image
from mmrl.data.prefetch import Decoded
from mmrl.data.routing import check_label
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


def pose(decoded: Decoded, family: Family, config: Config, rng: Random, progress: float, training: bool) -> Posed:
    task, sample = decoded.problem.task, decoded.problem.sample
    with located(sample.origin):
        if (made := task.prepare(sample, rng)) is not sample:
            images = list(map(load_image, made.images))
            kept = {name: getattr(sample, name) for name in ("id", "task", "source", "origin", "verifier")}
            sample = replace(made, images=images, **kept)
        clips: list[Clip] = decoded.clips or [read_clip(video, config) for video in sample.videos]
        context = Context(decoded.problem.options, progress, training, family.frames(sample.images, clips))
        check_label(task, sample, context)
        prompt = family.encode(compose(task, sample, context, rng), sample.images, clips)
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
