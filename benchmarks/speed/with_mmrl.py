"""mmrl's steps, through its public trainer."""

import random
import tempfile
from pathlib import Path

import mmrl
from measure import now, summary
from works import QUESTION, picture


@mmrl.register_task("chance")
class Chance(mmrl.Task):
    def verify(self, answer, sample, context):
        return random.random()


def settings(work, folder, steps):
    @mmrl.register_recipe("noise")
    def noise():
        for seed in range(steps * work.prompts):
            yield mmrl.Sample(task="chance", images=[picture(work, seed)], question=QUESTION)

    model = {"name": folder, "train_vision": work.train_vision, "lora": {"rank": work.lora} if work.lora else None}
    lengths = {"min_new_tokens": work.tokens, "max_new_tokens": work.tokens}
    return {
        "model": model | {"max_pixels": work.side**2, "video": {"max_pixels": work.side**2}},
        "data": {"train": [{"recipe": "noise"}]},
        "rollout": {"backend": "builtin", "group_size": work.group, **lengths},
        "algorithm": {"kl_coef": work.kl_coef},
        "train": {"prompts_per_step": work.prompts, "micro_batch_tokens": work.micro_batch_tokens, "save_every": 0},
    }


def mmrl_steps(work, folder, steps, trace=None):
    with tempfile.TemporaryDirectory() as output:
        config = settings(work, folder, steps + bool(trace)) | {"output": output}
        config["train"]["profile_step"] = steps + 1 if trace else None
        trainer, found = mmrl.Trainer(config), []
        for _ in range(steps):
            start = now()
            groups = trainer.step()
            metrics = trainer.metrics[-1]
            assert metrics["length"] == work.tokens and metrics["grad_norm"] > 0 and len(groups) == work.prompts
            phases = {"rollout": metrics["time/data"] + metrics["time/rollout"], "train": metrics["time/train"]}
            separate = metrics["tokens/computed"] + metrics["tokens/saved"]
            prompt_tokens = separate / work.prompts / work.group - (work.tokens - 1)
            found.append({"step": now() - start, **phases, "update": metrics["time/update"], "prompt": prompt_tokens})
        result = summary(found)
        if trace:
            trainer.step()
            for file in Path(output).glob("profile-*"):
                Path(trace, file.name).write_bytes(file.read_bytes())
        return result
