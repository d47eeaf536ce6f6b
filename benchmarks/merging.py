"""Prints how much of a LoRA run's update vLLM samples with in bfloat16: python benchmarks/merging.py [STEPS ...]

It needs vLLM. The model is SmolVLM-256M, trained on counting with a learning rate of 2e-5.
"""

import sys
import tempfile
from contextlib import nullcontext
from itertools import islice
from unittest.mock import patch

import torch

import mmrl
from mmrl.learner.token_scorer import TokenScorer
from mmrl.rollout.loader import sweep

SETTINGS = [
    "model.max_pixels=262144",  # vLLM reads only SmolVLM's full-size tiles
    "train={learning_rate: 2e-5, warmup_steps: 0, prompts_per_step: 2, steps: 1000}",
    "data.max_prompt_tokens=400",
    "data.eval=[]",
    "rollout={group_size: 8, max_new_tokens: 64}",
    "tasks.counting.rewards=[length]",
]
ROUNDINGS = {
    "nearest": lambda: patch("mmrl.models.adapters.rounded", lambda exact, dtype, _: exact.to(dtype)),
    "stochastic": nullcontext,
}


class Comparison:
    """Holds a run in bfloat16, and the same model in fp32 with its adapter apart."""

    def __init__(self, config, prompts, backend="vllm"):
        def trainer(dtype, sampler):
            changed = config.model_copy(deep=True)
            changed.model.dtype = dtype
            changed.rollout.backend = sampler
            changed.output = config.output / dtype
            return mmrl.Trainer(changed)

        self.trainer = trainer("bfloat16", backend)
        self._exact = trainer("float32", "builtin")._actor
        run = self.trainer._stages.current
        rows = sweep(run.sources[0], range(len(run.sources[0])), run.actor.family, run.config)
        self._prompts = [prompt for _, prompt in islice(rows, prompts)]

    def measure(self, rounding, group_size):
        """Returns the shares of the true change in log-probs that the sampler and the trainer show, and their gap."""
        actor = self.trainer._actor
        actor.policy.version += 1  # so that the weights are sent again
        with ROUNDINGS[rounding]():
            groups = actor.generate(self._prompts, group_size, 1.0, "measured")
        turns = [[trajectory.segments[0] for trajectory in group.trajectories] for group in groups]
        sampled = torch.tensor([logprob for group in turns for turn in group for logprob in turn.logprobs])

        def scored_by(scorer):
            for prompt in self._prompts:
                prompt.segment.media.features = None  # each model has its own precision
            groups = TokenScorer(scorer).logprobs(self._prompts, turns, "policy")
            return torch.tensor([logprob for group in groups for turn in group for logprob in turn])

        exact = self._exact.policy
        exact.model.load_state_dict(actor.policy.model.state_dict())
        with exact.reference():
            before = scored_by(self._exact)
        change = scored_by(self._exact) - before
        trained = scored_by(actor)
        with actor.policy.reference():
            untrained = scored_by(actor)

        def share(logprobs):
            return ((logprobs - before) @ change / (change @ change)).item() if change.any() else None

        return {
            "tokens": len(change),
            "true change": change.abs().mean().item(),
            "sampler's share": share(sampled),
            "trainer's share": share(trained),
            "share without the adapter": share(untrained),  # bfloat16's own error, which is 0 given enough tokens
            "gap": (sampled - trained).abs().mean().item(),
        }


def main(steps):
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(mmrl.load_config("counting", [*SETTINGS, f"output={folder}"]), prompts=24)
        for step in steps:
            while comparison.trainer.steps_done < step:
                comparison.trainer.step()
            for rounding in ROUNDINGS if step else ["stochastic"]:
                print(f"step {step}, {rounding}:", comparison.measure(rounding, group_size=48), flush=True)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [0, 10, 50])
