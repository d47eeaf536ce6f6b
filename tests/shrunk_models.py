"""Makes small random models from the makers' published files: their configs, processors, templates and vocabularies.

Only the depth and the widths change. The weights are saved in bfloat16, in shards, under the published names.
"""

import json
import os
import shutil
from difflib import SequenceMatcher
from pathlib import Path

import torch
import transformers
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

# A folder with a folder of small files for each model. The hub's cache will do as well.
FOLDER = Path(os.environ["PUBLISHED_MODELS"]).absolute() if os.environ.get("PUBLISHED_MODELS") else None
_WEIGHT_FILES = "*.safetensors", "*.safetensors.index.json", "*.bin", "*.onnx", "*.gguf", "*.pt", "*.pth"
_TEXT_SIZES = {
    "intermediate_size": 192,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,  # like the published ones, an expert's matrices are not square
    "shared_expert_intermediate_size": 48,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
}
_ENCODER_SIZES = {
    "depth": 2,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 100,  # like Qwen2.5-VL's, it is no multiple of 8
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 32,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0],
    "mm_embed_dim": 64,
    "output_proj_dims": 64,
}
# Gemma's tokenizer_config.json does not number its tokens, and its generation config ends a turn at these.
_GEMMA_IDS = {"<pad>": 0, "<eos>": 1, "<bos>": 2, "<unk>": 3, "<|tool_response>": 50, "<turn|>": 106}


def published_folders():
    """Returns each model's folder by its name."""
    found = {}
    for config in sorted(FOLDER.rglob("config.json")) if FOLDER else []:
        top = config.relative_to(FOLDER).parts[0] if config.parent != FOLDER else FOLDER.name
        if "vision_config" in _read(config):
            found.setdefault(top, config.parent)
    return found


def is_quantised(source):
    return "quantization_config" in _read(source / "config.json")


def shrink(source, folder):
    """Writes the model to `folder`. A source that lacks a processor or a vocabulary borrows a similar model's."""
    folder.mkdir(parents=True)
    _copy_small_files(source if _has_a_processor(source) else _similar(source, _has_a_processor), folder)
    config = _read(source / "config.json")
    _shrink_config(config)
    (folder / "config.json").write_text(json.dumps(config))
    if not _has_a_vocabulary(folder):
        _write_vocabulary(source, config, folder)
    if not is_quantised(source):
        _write_weights(config, folder)
    return folder


def stored_weights(folder):
    return {name: weight for file in Path(folder).glob("*.safetensors") for name, weight in load_file(file).items()}


def _read(file):
    return json.loads(file.read_bytes())


def _copy_small_files(source, folder):
    for file in source.iterdir():
        if file.is_file() and not any(map(file.match, _WEIGHT_FILES)):
            shutil.copyfile(file, folder / file.name)


def _has_a_processor(folder):
    return (folder / "tokenizer_config.json").exists()


def _has_a_vocabulary(folder):
    return any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def _text_config(config):
    return config.get("text_config", config)


def _similar(source, has_it):
    """Returns the folder with the same size of vocabulary whose model type is the closest, or None."""
    own = _read(source / "config.json")
    closeness = {}
    for folder in filter(has_it, published_folders().values()):
        other = _read(folder / "config.json")
        if _text_config(other)["vocab_size"] == _text_config(own)["vocab_size"]:
            closeness[folder] = SequenceMatcher(a=own["model_type"], b=other["model_type"]).ratio()
    return max(closeness, key=closeness.get, default=None)


def _shrink_config(config):
    """Heads keep their size, since the rotary settings and the kernels depend on it."""
    text = _text_config(config)
    head_size = text["hidden_size"] // text["num_attention_heads"]
    text["hidden_size"] = 128 if "head_dim" in text else 2 * head_size
    text |= {key: size for key, size in _TEXT_SIZES.items() if text.get(key)}
    text["num_hidden_layers"] = 4 if text.get("num_kv_shared_layers") else 2
    if text.get("layer_types"):
        kinds = list(dict.fromkeys(text["layer_types"]))
        text["layer_types"] = (kinds * 4)[: text["num_hidden_layers"]]
    for encoder in filter(None, [config["vision_config"], config.get("audio_config")]):
        encoder |= {key: size for key, size in _ENCODER_SIZES.items() if encoder.get(key)}
    vision = config["vision_config"]
    if config["model_type"] == "qwen2_vl":
        vision |= {"depth": 2, "embed_dim": 64, "num_heads": 2, "hidden_size": text["hidden_size"]}
    elif "out_hidden_size" in vision:
        vision["out_hidden_size"] = text["hidden_size"]


def _write_vocabulary(source, config, folder):
    """Every special token gets its published id."""
    settings = _read(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        _write_gemmas_vocabulary(config, settings, folder)
        return
    # A byte-level vocabulary follows from its merges.
    lender = _similar(source, lambda other: (other / "merges.txt").exists())
    merges = (lender / "merges.txt").read_text(encoding="utf-8").splitlines() if lender else []
    pairs = [tuple(line.split(" ")) for line in merges if not line.startswith("#version")]
    pieces = [*bytes_to_unicode().values(), *map("".join, pairs)]
    first_added = min(map(int, settings["added_tokens_decoder"]))
    pieces += [f"unused{number}" for number in range(len(pieces), first_added)]
    tokenizer = transformers.Qwen2Tokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=pairs)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _write_gemmas_vocabulary(config, settings, folder):
    ids = _GEMMA_IDS | {"<|video|>": config["video_token_id"]}
    special = {role: token for role, token in settings.items() if role.endswith("_token")}
    numbered = [role for role in special if f"{role}_id" in config and special[role] not in ids]
    ids |= {special[role]: config[f"{role}_id"] for role in numbered}
    letters = ["\u2581", "\n", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    unnumbered = iter([*(token for token in special.values() if token not in ids), *letters])
    for number in sorted(set(range(_text_config(config)["vocab_size"])) - set(ids.values())):
        ids[next(unnumbered, f"\u2581{number}")] = number
    transformers.GemmaTokenizer(vocab=ids, merges=[]).backend_tokenizer.save(str(folder / "tokenizer.json"))


@torch.no_grad()
def _write_weights(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        if weight.ndim == 1:  # a norm or a bias that does nothing would hide a mistake
            weight += 0.1 * torch.randn(weight.shape)
    model.to(torch.bfloat16).save_pretrained(folder / "saved")
    weights = stored_weights(folder / "saved")
    for name, weight in weights.items():
        if config["model_type"] == "qwen3_vl_moe" and ".experts." in name:
            weights[name] = weight.mT.contiguous()
        elif name.endswith("A_log"):
            weights[name] = weight.float() + 1e-3 * torch.randn(weight.shape)
    if _text_config(config).get("mtp_num_hidden_layers"):
        width = _text_config(config)["hidden_size"]
        weights["mtp.fc.weight"] = torch.randn(width, 2 * width, dtype=torch.bfloat16)
    save_torch_state_dict(weights, folder, max_shard_size="1MB")
    shutil.rmtree(folder / "saved")
