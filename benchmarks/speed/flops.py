"""The matrix FLOPs that a step cannot do without, counted from the model's shape."""

import torch
import transformers


def needed_flops(work, folder, prompt_tokens):
    """For the rollout and for the training pass. A causal mask counts as half, and adapters as nothing."""
    architecture = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(architecture)
    text, layer = architecture.get_text_config(), model.get_decoder().layers[0]
    layers, fed = text.num_hidden_layers, work.group * (work.tokens - 1)
    # Only the last of a prompt's tokens needs the last layer's MLP.
    linear = layers * _per_row(layer) * (prompt_tokens + fed) - _per_row(layer.mlp) * (prompt_tokens - 1)
    linear += _per_row(model.lm_head) * work.group * work.tokens
    attention = layers * 4 * text.hidden_size * (prompt_tokens**2 / 2 + fed * (prompt_tokens + work.tokens / 2))
    tower = _tower(work, model)
    reference = linear + attention + tower * work.train_vision if work.kl_coef else 0
    training = (2 if work.lora else 3) * linear + 3 * attention + 3 * tower * work.train_vision
    return work.prompts * (linear + attention + tower), work.prompts * (reference + training)


def _tower(work, model):
    vision = model.config.vision_config
    patches = (work.side // vision.patch_size) ** 2
    if hasattr(model.model, "visual"):
        tower, whole = model.model.visual, len(vision.fullatt_block_indexes)
        keys = whole * patches + (vision.depth - whole) * min(patches, (vision.window_size // vision.patch_size) ** 2)
        linear = _per_row(tower.blocks) + _per_row(tower.patch_embed) + _per_row(tower.merger) / 4
    else:
        keys = vision.num_hidden_layers * patches
        linear = _per_row(model.model.vision_model) + _per_row(model.model.connector) / model.config.scale_factor**2
    return max(1, work.frames // 2) * patches * (linear + 4 * vision.hidden_size * keys)


def _per_row(module):
    kinds = torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d
    return sum(2 * each.weight.numel() for each in module.modules() if isinstance(each, kinds))
