"""Models outside our families: LLaVA, and Gemma 3 for its sliding windows and token types."""

import pytest
import torch
import transformers

import mmrl
from helpers import make_config
from mmrl.inference.generic import GenericSampler
from mmrl.models.families.tiny import tiny_text_config, tiny_tokenizer
from stock import (
    FLAT_GROUP,
    accumulate_gradient,
    encode,
    gradients,
    make_policy,
    mixed_group,
    sampling,
    stock_step,
    worst_error,
)

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}\n{% endfor %}assistant:"
)
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 56, "patch_size": 14}


def llava():
    tokenizer = tiny_tokenizer(transformers.GPT2Tokenizer, ["<|endoftext|>", "<image>"])
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    processor = transformers.LlavaProcessor(
        pixels, tokenizer, 14, "default", TEMPLATE.replace("MARKER", "<image>"), num_additional_image_tokens=1
    )
    return processor, transformers.LlavaConfig(
        vision_config=TOWER | {"model_type": "clip_vision_model"},
        text_config=tiny_text_config(tokenizer) | {"model_type": "llama"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )


def gemma3():
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tiny_tokenizer(
        transformers.GPT2Tokenizer, ["<|endoftext|>", *roles.values()], extra_special_tokens=roles
    )
    pixels = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    processor = transformers.Gemma3Processor(pixels, tokenizer, TEMPLATE.replace("MARKER", "<start_of_image>"), 4)
    return processor, transformers.Gemma3Config(
        vision_config=TOWER,
        text_config=tiny_text_config(tokenizer) | {"head_dim": 32, "sliding_window": 16},
        mm_tokens_per_image=4,
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in roles.items()},
    )


def saved(build):
    processor, architecture = build()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(architecture)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=list(range(400)))
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return "model.name=model"


@pytest.mark.parametrize("overrides", [["model.train_vision=true"], ["model.lora.rank=2", "algorithm.kl_coef=0.1"]])
def test_gradients_equal_the_stock_models(overrides):
    config = make_config(saved(llava), "rollout.temperature=0.7", "train.gradient_checkpointing=true", *overrides)
    policy = make_policy(config)
    prompts = [encode(policy.family, kind) for kind in ["text", "unequal images", "image"]]
    rollouts, _, expected = stock_step(policy, config, prompts, [mixed_group(policy)] * 2 + [FLAT_GROUP])
    assert accumulate_gradient(policy, rollouts, config).metrics["logprob_gap"] < 2e-5
    assert worst_error(gradients(policy.model), expected) < 1e-4


@pytest.mark.parametrize("build", [llava, gemma3])
def test_it_trains_with_one_line_of_warning(build, capsys):
    overrides = "rollout.temperature=0.7", "rollout.max_new_tokens=8", "train.gradient_checkpointing=true"
    trainer = mmrl.train(make_config(saved(build), "data.eval=[{recipe: {name: colours, count: 2}}]", *overrides))
    assert capsys.readouterr().err.count("generic path") == 1
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 2e-5 for step in trainer.metrics[1:])
    assert not any("vision" in name or "projector" in name for name in trainer._actor.policy.trainable())


def test_a_cold_start_and_a_sequence_loss_do_not_depend_on_the_split():
    stages = "stages=[{algorithm: {name: sft}}, {algorithm: {name: gspo, kl_coef: 0.1, high_entropy_share: 0.5}}]"
    runs = [(saved(llava), stages, f"train.micro_batch_tokens={size}", f"output=run-{size}") for size in (1, 4096)]
    split, whole = ([step["grad_norm"] for step in mmrl.train(make_config(*each)).metrics] for each in runs)
    assert min(whole) > 0 and split == pytest.approx(whole, rel=1e-3)


def test_the_checkpoints_generation_defaults_do_not_apply():
    policy = make_policy(make_config(saved(llava)))
    (group,) = GenericSampler(policy).generate([encode(policy.family, "image")], sampling(policy, size=8))
    assert len({each.ids for each in group}) == 8
    assert min(token for each in group for token in each.ids) < 400


def test_video_and_text_only_models_are_refused_by_name():
    with pytest.raises(mmrl.UserError, match="cannot read video"):
        encode(make_policy(make_config(saved(llava))).family, "video")
    transformers.LlamaConfig().save_pretrained("llama")
    with pytest.raises(mmrl.UserError, match="llama is not a decoder-only image-text model"):
        make_policy(make_config("model.name=llama"))
