"""The training pass on a video, against one pass of the stock model for each completion."""

import copy
import random
from types import SimpleNamespace

import torch

from measure import peak_bytes, timed
from mmrl import Completion, Message
from mmrl.algorithms.losses import kl_estimate
from mmrl.config.loading import load_config
from mmrl.core.segment import Segment
from mmrl.core.trajectory import RolloutGroup, Trajectory
from mmrl.core.video import Clip
from mmrl.distributed.cluster import Cluster
from mmrl.learner.gradient import GradientPass
from mmrl.models.loading import load_family, load_weights, pick_device, pick_dtype
from mmrl.models.policy import Policy
from with_mmrl import settings
from works import QUESTION, picture


def _setup(work, folder):
    config = load_config(settings(work, folder, 1), ["rollout.max_logprob_gap=1e9"])
    family, times = load_family(config.model), tuple(number / 2 for number in range(work.frames))
    clip = Clip([picture(work, seed) for seed in range(work.frames)], times, work.frames / 2)
    rng = random.Random(0)
    completions = [(tuple(rng.choices(range(500), k=work.tokens)), rng.gauss()) for _ in range(work.group)]
    return config, family, family.encode([Message("user", f"<video>{QUESTION}")], [], [clip]), completions


def _result(run, model, prompt, repeats):
    seconds = timed(run, repeats)
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    return {"train": seconds, "peak": peak_bytes(), "prompt": len(prompt), "norm": float(norm)}


def mmrl_pass(work, folder, steps):
    config, family, prompt, completions = _setup(work, folder)
    policy = Policy(family, config)
    trajectories = [
        Trajectory([Segment.of_turn(ids, [0.0] * len(ids))], Completion("", advantage=advantage))
        for ids, advantage in completions
    ]
    group = RolloutGroup(SimpleNamespace(segment=prompt), trajectories)  # the pass reads nothing else of a prompt
    gradient = GradientPass(policy, config, Cluster())
    return _result(
        lambda: gradient.run(gradient.pack([group]), policy.model.zero_grad), policy.model, prompt, steps - 1
    )


def stock_pass(work, folder, steps):
    _, family, prompt, completions = _setup(work, folder)
    model = load_weights(family, pick_device(), pick_dtype("auto", pick_device()))
    original = copy.deepcopy(model).requires_grad_(False)

    def logprobs(model, ids):
        inputs, ids = prompt.inputs_for(model.device, model.dtype), torch.tensor([ids], device=model.device)
        for name, more in [("input_ids", ids), ("attention_mask", ids * 0 + 1), ("mm_token_type_ids", ids * 0)]:
            inputs[name] = torch.cat([inputs[name], more[:, :-1]], dim=1)
        logits = model(**inputs, use_cache=False, logits_to_keep=work.tokens).logits[0]
        return logits.float().log_softmax(-1).gather(1, ids.T)

    def run():
        model.zero_grad()
        for ids, advantage in completions:
            found = logprobs(model, ids)
            loss = work.kl_coef * kl_estimate(found, logprobs(original, ids)) - advantage * found
            (loss.mean() / work.group).backward()

    return _result(run, model, prompt, steps - 1)
