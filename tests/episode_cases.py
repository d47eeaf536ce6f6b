"""Tasks and stand-ins that the tests of episodes share, also those that run in other processes."""

import json
import zlib
from collections import deque
from dataclasses import replace
from functools import cache

import torch

import mmrl
from helpers import colours, make_config, noise
from mmrl import Observation, Video
from mmrl.core.segment import Segment
from mmrl.data.routing import Router
from mmrl.data.source import open_sources
from mmrl.distributed.cluster import Cluster
from mmrl.inference.sampling import Place
from mmrl.models.loading import load_family
from mmrl.rollout.actor import Actor
from mmrl.rollout.loader import sweep
from stock import accumulate_gradient, gradients, stock_logprobs, stock_models

WANDERING = "data.train=[{recipe: wandering}]", "rollout.max_new_tokens=5", "model.video.max_pixels=16384"


@cache
def short_video():
    return Video.from_frames([noise(64, 64, seed) for seed in range(6)], fps=2)


@mmrl.register_recipe("wandering")
def wandering(count: int = 8, text_only: bool = False):
    for number, sample in enumerate(colours(count)):
        yield replace(sample, task="wander", images=[] if text_only and number % 2 else sample.images)


@mmrl.register_task("wander")
class Wander(mmrl.Task):
    """What comes back, and when the episode ends, depends on the turn's text, so a group's episodes all differ."""

    class Options(mmrl.Task.Options):
        video: bool = True

    def respond(self, text, sample, context):
        replies = [
            None,
            Observation("Only text."),
            Observation("One image.", images=[noise(84, 112, 1)]),
            Observation(images=[noise(84, 112, 2)]),
            Observation("Two images.", images=[noise(140, 64, 3), noise(64, 64, 4)]),
            Observation("Both.", images=[noise(64, 90, 5)], videos=[short_video()] * context.options.video),
        ]
        return replies[zlib.crc32(text.encode()) % len(replies)]

    def find_answer(self, reply, sample, context):
        return reply

    def verify(self, answer, sample, context):
        return zlib.crc32(answer.encode()) % 5 / 4


def actor_and_prompts(config, count=2, cluster=None, zero=0):
    router = Router(config.tasks)
    (source, *_), _ = open_sources(config, router)
    actor = Actor(config, load_family(config.model), router, cluster or Cluster(), zero)
    prompts = [prompt for _, prompt in sweep(source, range(min(count, len(source))), actor.family, config)]
    for prompt in prompts:
        if isinstance(prompt, Exception):
            raise prompt
    return actor, prompts


def sampled_groups(actor, prompts, size=6):
    groups = actor.generate(prompts, size, actor.config.rollout.temperature, "test")
    for group in groups:
        for number, trajectory in enumerate(group.trajectories):
            trajectory.completion.advantage = (number + 1) * (-1) ** number / 4
    return groups


def as_one_input(prompt, segments):
    """Lays an episode out for the stock model, which works out the positions and the masks itself."""
    parts = [prompt, *segments]
    ids = torch.tensor([[token for part in parts for token in part.ids]])
    token_inputs = {"input_ids": ids}
    for name in {name for part in parts for name in getattr(part, "token_inputs", ()) if "type" in name}:
        types = [getattr(part, "token_inputs", {}).get(name, ids.new_zeros(1, len(part))) for part in parts]
        token_inputs[name] = torch.cat(types, dim=1)
    all_media = [part.media for part in parts if part.media]
    inputs = {}
    for name in {name for media in all_media for name in media.inputs}:
        values = [media.inputs[name] for media in all_media if name in media.inputs]
        inputs[name] = torch.cat(values, dim=1 if values[0].ndim == 5 else 0)  # SmolVLM has a row of tiles
    media = replace(all_media[0], inputs=inputs) if all_media else None
    return replace(prompt, ids=tuple(ids[0].tolist()), token_inputs=token_inputs, media=media)


def stock_episodes(policy, config, groups):
    """Runs the stock model on each turn. Returns its worst gap to the sampler's log-probs, and the gradients."""
    _, stock = stock_models(policy, config)
    masks = config.rollout.temperature, config.rollout.min_new_tokens
    total = sum(trajectory.completion.length for group in groups for trajectory in group.trajectories)
    gap = 0.0
    for group in groups:
        for trajectory in group.trajectories:
            for place, turn in list(enumerate(trajectory.segments))[::2]:
                before = as_one_input(group.prompt.segment, trajectory.segments[:place])
                logprobs = stock_logprobs(stock, policy, before, turn.ids, *masks)
                (-trajectory.completion.advantage * logprobs.sum() / total).backward()
                gap = max(gap, (logprobs - torch.tensor(turn.logprobs)).abs().max().item())
    return gap, gradients(stock)


def worst_episode_gap(policy, config, groups):
    """Between the sampler's log-probs and the training pass's, over single tokens."""
    config = config.model_copy(deep=True)
    config.rollout.max_logprob_gap = 1e9
    gaps = []
    for group in groups:
        for trajectory in group.trajectories:
            found = accumulate_gradient(policy, [replace(group, trajectories=[trajectory])], config).logprobs.cpu()
            sampled = [value for turn in trajectory.segments[::2] for value in turn.logprobs]
            gaps.append((found - torch.tensor(sampled)).abs().max().item())
    return max(gaps)


def variety(groups):
    """The numbers of turns that occur, and whether any image and any video came back."""
    episodes = [trajectory.completion.turns for group in groups for trajectory in group.trajectories]
    lengths = sorted({sum(turn.role == "assistant" for turn in turns) for turns in episodes})
    turns = [turn for turns in episodes for turn in turns]
    return lengths, any(turn.images for turn in turns), any(turn.videos for turn in turns)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play_scripts(scripts, *overrides, family="qwen2.5-vl"):
    """Plays and scores one group, whose members write these turns. Only the sampler is a stand-in."""
    actor, (prompt,) = actor_and_prompts(make_config(*overrides, family=family), count=1)

    def play(prompts, sampling, environment):
        left = [deque(script) for script in scripts]

        def write(place):
            ids = actor.family.encode_reply(left[place.member].popleft(), prompt.segment.options)
            limit = sampling.max_new_tokens
            environment.take_turn(place, Segment.of_turn(ids[:limit], [0.0] * len(ids[:limit]), len(ids) > limit))

        for member in range(len(scripts)):
            write(Place(0, member))
        while environment.is_busy:
            for place, segments in environment.resumptions(wait=True):
                if segments:
                    write(place)

    actor.sampler.play = play
    groups = actor.generate([prompt], len(scripts), 1.0, "test")
    actor.score(groups)
    return actor, groups[0]
