"""TRL's GRPOTrainer on the same work, with what slows it down turned off."""

import random
import tempfile
from collections import Counter

import datasets
import peft
import torch
import transformers
import trl

from measure import DTYPE, ON_GPU, now, summary
from mmrl.models.attention import install_encoder_attention
from mmrl_kernels.selection import select_kernels
from works import QUESTION, picture


def chance(completions, **_):
    return [random.random() for _ in completions]


class _Clock(transformers.TrainerCallback):
    def __init__(self):
        self.steps, self._seconds = [], Counter()

    def watch(self, owner, method, phase):
        original = getattr(owner, method)

        def watched(*arguments, **options):
            start = now()
            result = original(*arguments, **options)
            self._seconds[phase] += now() - start
            return result

        setattr(owner, method, watched)

    def on_train_begin(self, *_, **__):
        self._start = now()

    def on_step_end(self, *_, **__):
        seconds, self._seconds = self._seconds, Counter()
        step, self._start = now() - self._start, now()
        # Its reference pass runs with the rollout, and is counted with the training pass as mmrl's is.
        train = seconds["all"] - seconds["sample and score"] + seconds["log-probs"]
        self.steps.append(
            {"step": step, "rollout": seconds["all"] - train, "train": train, "update": step - seconds["all"]}
        )


def trl_steps(work, folder, steps):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=DTYPE)
    if ON_GPU:  # as flash-attn would, this keeps the tower from looping over its windows in Python
        install_encoder_attention(model, select_kernels(torch.device("cuda"), DTYPE))
        model.config.text_config._attn_implementation = "sdpa"
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = processor.image_processor.do_resize = False
    language = {id(each) for each in (*model.get_decoder().parameters(), *model.lm_head.parameters())}
    for weight in model.parameters():
        weight.requires_grad_(work.train_vision or id(weight) in language)
    linear = r".*(text|language)_model.*_proj"
    lora = peft.LoraConfig(r=work.lora, lora_alpha=2 * work.lora, target_modules=linear) if work.lora else None
    question = [{"role": "user", "content": QUESTION}]
    rows = [{"prompt": question, "image": picture(work, seed)} for seed in range(steps * work.prompts)]
    placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    with tempfile.TemporaryDirectory() as output:
        settings = trl.GRPOConfig(
            output,
            max_steps=steps,
            num_generations=work.group,
            per_device_train_batch_size=work.micro_batch,
            gradient_accumulation_steps=work.prompts * work.group // work.micro_batch,
            max_completion_length=work.tokens,
            generation_kwargs={"min_new_tokens": work.tokens, "suppress_tokens": list(filter(None, placeholders))},
            beta=work.kl_coef,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            use_cpu=not ON_GPU,
            bf16=ON_GPU,
            save_strategy="no",
            report_to="none",
            logging_steps=1,
            disable_tqdm=True,
        )
        clock = _Clock()
        trainer = trl.GRPOTrainer(
            model,
            reward_funcs=chance,
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=processor,
            peft_config=lora,
            callbacks=[clock],
        )
        clock.watch(trainer, "training_step", "all")
        clock.watch(trainer, "_generate_and_score_completions", "sample and score")
        if trainer.ref_model:
            clock.watch(trainer.ref_model, "forward", "log-probs")
        trainer.train()
    first = trainer.state.log_history[0]
    assert first["completions/min_length"] == work.tokens and first["grad_norm"] > 0
    prompt_tokens = first["num_tokens"] / work.prompts / work.group - work.tokens
    return summary(clock.steps) | {"prompt": prompt_tokens}
