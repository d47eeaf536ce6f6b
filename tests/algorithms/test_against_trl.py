"""Where TRL has a method, its own trainers give the same advantages, loss and gradients on the same model."""

import datasets
import pytest
import torch
import trl

import formulas
from helpers import make_config
from mmrl.algorithms.advantages import advantages
from mmrl.core.segment import Segment
from stock import accumulate_gradient, encode, gradients, make_group, make_policy, nudge, stock_models, worst_error

REWARDS = [[1.0, 0.0, 0.3, 0.0], [0.5, 0.5, 0.5, 0.5], [0.0, 0.9, 1.0, 1.0]]
LONGEST = 9
METHODS = {  # our settings, and TRL's
    "grpo": ("{name: grpo}", {"loss_type": "dapo"}),
    "dapo": ("{name: dapo}", {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ("{name: dr_grpo}", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        "{name: gspo}",
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ("{name: cispo}", {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": ("{name: sapo}", {"loss_type": "sapo"}),
    "rloo": ("{name: rloo}", {}),
    "TRL's bnpo": ("{scale: batch}", {"loss_type": "bnpo", "scale_rewards": "batch"}),
    "KL": (
        "{aggregation: sequence, kl_coef: 0.5}",
        {"loss_type": "grpo", "beta": 0.5, "use_bias_correction_kl": False},
    ),
    "entropy bonus": ("{entropy_coef: 0.3}", {"loss_type": "dapo", "entropy_coef": 0.3}),
    "high-entropy tokens": ("{high_entropy_share: 0.3}", {"loss_type": "dapo", "top_entropy_quantile": 0.3}),
}


def rival(method, model, processor):
    def given(completions, **_):
        return [reward for group in REWARDS for reward in group]

    make_settings, make = (trl.RLOOConfig, trl.RLOOTrainer) if method == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": LONGEST}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "beta": 0.0}
    model.save_pretrained("model")
    rows = datasets.Dataset.from_list([{"prompt": "2 + 2"}] * 3)
    settings = make_settings("trl", **sizes, **plain | METHODS[method][1])
    trainer = make("model", reward_funcs=given, args=settings, train_dataset=rows, processing_class=processor)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


@pytest.mark.parametrize("method", METHODS)
def test_off_policy_with_clipping_active(method):
    config = make_config(f"algorithm={METHODS[method][0]}", f"rollout.max_new_tokens={LONGEST}")
    policy, settings = make_policy(config), config.algorithm
    policy.bans.zero_()  # TRL lets a model write image placeholders
    trainer = rival(method, stock_models(policy, config)[0], policy.family.processor)
    nudge(policy, 0.005)
    trainer.model.load_state_dict(policy.model.state_dict())
    inputs = trainer._generate_and_score_completions(
        [{"prompt": [{"role": "user", "content": "What is 2 + 2?"}]} for _ in range(12)]
    )

    ours = advantages(REWARDS, settings.baseline, settings.scale)
    assert torch.tensor(ours).flatten().tolist() == pytest.approx(
        inputs["advantages"].tolist(), rel=3e-4
    )  # its epsilon is 1e-4
    inputs["advantages"] = torch.tensor(ours).flatten()

    prompt, sizes = encode(policy.family, "text"), [9, 3, 1, 6, 2, 7, 9, 4, 5, 8, 2, 6]
    assert inputs["prompt_ids"][0].tolist() == list(prompt.ids)
    inputs["completion_mask"] = mask = (torch.arange(LONGEST) < torch.tensor(sizes)[:, None]).int()
    inputs["num_items_in_batch"], ids = mask.sum(), torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    with torch.no_grad():
        old = trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), LONGEST)[0].clone()
    completions = []
    for number, size in enumerate(sizes):
        old[number, :size] += formulas.shift(number, size)
        tokens, logprobs = (tuple(each[number, :size].tolist()) for each in (inputs["completion_ids"], old))
        completions.append(Segment.of_turn(tokens, logprobs))
    inputs |= {"old_per_token_logps": old, "old_logps": (old * mask).sum(1)}
    (loss := trainer._compute_loss(trainer.model, inputs)).backward()

    rollouts = [
        make_group(encode(policy.family, "text"), completions[4 * n :][:4], ours[n], "replayed") for n in range(3)
    ]
    config.train.micro_batch_tokens = len(prompt) + 12
    found = accumulate_gradient(policy, rollouts, config).metrics
    own, theirs = gradients(policy.model), gradients(trainer.model)
    assert found["clipped"] > 0 and found["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert worst_error(own, {name: theirs[name] for name in own}) < 1e-4
