"""A loaded model, ready to sample from and to train."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.console import notice
from mmrl.models.attention import install_encoder_attention
from mmrl.models.decoder import Attend, MediaRows, attention_shape, run_decoder
from mmrl.models.family import EncodedPrompt, Family, SharingFamily
from mmrl.models.feature_cache import FeatureCache
from mmrl.models.joined import join_weights
from mmrl.models.loading import load_weights, pick_device, pick_dtype
from mmrl.models.sharding import Sharding
from mmrl.models.shortcuts import speed_up_layers
from mmrl.models.trainable import choose_trainable, enable_checkpointing
from mmrl_kernels.selection import Kernels, ModelShape, select_kernels
from mmrl_kernels.softmax import BANNED, BANNED_EARLY
from mmrl_kernels.transfer import upload

_ENCODER_BATCH_PIXELS = 1 << 25  # values in one pass of the vision encoder: about 7,000 of Qwen2.5-VL's image tokens


class Policy:
    def __init__(self, family: Family, config: Config, on_device: bool = True) -> None:
        """Unless `on_device`, the weights wait in host memory."""
        self.family = family
        self.sharding = Sharding()
        self.version = 0  # counts the changes to the weights, so that a sampler knows when its copy is stale
        self.device = pick_device()
        self.dtype = pick_dtype(config.model.dtype, self.device)
        self.model = load_weights(family, self.device if on_device else torch.device("cpu"), self.dtype)
        self.shares_prompts = isinstance(family, SharingFamily)
        self.kernels = self._install_kernels()
        self._adapter = choose_trainable(self.model, family.language_model(self.model), config.model, config.train.seed)
        if self.shares_prompts:
            speed_up_layers(self.model, self.device, self.kernels)
            join_weights(family.language_model(self.model))
        # Features depend on their batch in the last bit. A CPU gains nothing from batches, and resumes bit for bit.
        self.encoder_batch_pixels = 0 if self.device.type == "cpu" else _ENCODER_BATCH_PIXELS
        self._cache = None if config.model.train_vision else FeatureCache(config.train.feature_cache_mb << 20)
        self.original: Policy | None = None
        # Turning the adapters off gives only the model as loaded. For a later stage they are copied, and nothing else.
        if any(each.config.algorithm.kl_coef and (each.start or not self._adapter) for each in stages_of(config)):
            self.original = self._frozen_copy()
        if config.train.gradient_checkpointing:
            enable_checkpointing(self.model)
        ends = self.model.generation_config.eos_token_id
        self.end_ids = sorted({*(ends if isinstance(ends, list) else [ends]), family.tokenizer.eos_token_id} - {None})
        self.bans = self._bans()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.trainable().items():
            weight.copy_(weights[name])
        self.version += 1

    @contextmanager
    def reference(self) -> Iterator["Policy"]:
        """The policy as it was when the stage began. With LoRA that costs no second model."""
        if self.original:
            yield self.original
        else:
            assert self._adapter, "a reference is kept only for a KL term"
            with self._adapter.disable_adapter():
                yield self

    @torch.no_grad()
    def load_reference(self, weights: Mapping[str, Tensor]) -> None:
        assert self.original
        for name in self.trainable():
            weight = self.original.model.get_parameter(name)
            with self.original.sharding.gathered([weight], to_change=True):
                weight.copy_(weights[name])

    def cache_features(self, prompts: Sequence[EncodedPrompt]) -> None:
        """Gives each prompt a frozen vision encoder's features, so that no later pass has to wait for them."""
        if self._cache is None or not self.shares_prompts:
            return
        missing = [prompt for prompt in prompts if prompt.media_key and prompt.features is None]
        by_key = {prompt.media_key: prompt for prompt in missing}
        found = {key: self._cache.get(key) for key in by_key}
        new = [prompt for key, prompt in by_key.items() if found[key] is None]
        for prompt, features in zip(new, self._encode_media(new), strict=True):
            found[prompt.media_key] = features
            self._cache.add(prompt.media_key, features)
        for prompt in missing:
            prompt.features = found[prompt.media_key]

    def features(self, prompts: Sequence[EncodedPrompt]) -> list[Tensor]:
        """Returns the vision encoder's features of those prompts that have media."""
        with_media = [prompt for prompt in prompts if prompt.media_key]
        if self._cache is None:
            return self._encode_media(with_media)
        self.cache_features(with_media)
        features = []
        for prompt in with_media:
            assert prompt.features is not None
            prompt.features = upload(prompt.features, self.device)
            features.append(prompt.features)
        return features

    def hidden_states(
        self, ids: Tensor, positions: Tensor, features: Sequence[Tensor], attend: Attend, read: Tensor
    ) -> Tensor:
        """Runs the language model on tokens laid end to end, and returns the states of those at `read`.

        `attend` decides which tokens see each other. `ids`, `positions` and `read` are in host memory, and `read` may
        have repeats.
        """
        assert isinstance(self.family, SharingFamily)
        decoder = self.family.language_model(self.model)
        media = None
        if features:
            placeholders = torch.isin(ids, torch.tensor(self.family.placeholder_ids)).nonzero().squeeze(1)
            width = self.family.architecture.get_text_config().hidden_size
            media = MediaRows(upload(placeholders, self.device), torch.cat(list(features)).split(width, dim=1))
        distinct, repeated = read.unique(return_inverse=True)
        hidden = run_decoder(
            decoder,
            upload(ids, self.device),
            self.family.position_ids(upload(positions, self.device)),
            media,
            attend,
            upload(distinct, self.device),
            self.kernels.elementwise,
        )
        return hidden.index_select(0, upload(repeated, self.device))

    def head_weight(self) -> Tensor:
        """The output layer's matrix, with its adapter if it has one."""
        head = self.model.get_output_embeddings()
        adapted = hasattr(head, "lora_A") and not head.disable_adapters
        weight: Tensor = head.weight + head.get_delta_weight("default") if adapted else head.weight
        return weight

    def text(self, ids: Sequence[int]) -> str:
        """Keeps control tokens, which delimit Qwen2-VL's boxes, but not the one that ends the completion."""
        shown = ids[:-1] if ids[-1] in self.end_ids else ids
        return str(self.family.tokenizer.decode(list(shown), clean_up_tokenization_spaces=False))

    def _encode_media(self, prompts: Sequence[EncodedPrompt]) -> list[Tensor]:
        assert isinstance(self.family, SharingFamily)
        batches: list[list[EncodedPrompt]] = []
        pixels = 0
        for prompt in prompts:
            pixels += prompt.pixel_count
            if not batches or pixels > self.encoder_batch_pixels:
                batches.append([])
                pixels = prompt.pixel_count
            batches[-1].append(prompt)
        return [features for batch in batches for features in self.family.features(self.model, batch)]

    def _install_kernels(self) -> Kernels:
        if not self.shares_prompts:
            notice(
                f"{self.family.architecture.model_type} is not one of mmrl's model families: it trains on the generic "
                "path, which computes the prompt again for each completion and is several times slower."
            )
            return Kernels()
        sizes = {each.head_dim for each in self.model.modules() if isinstance(getattr(each, "head_dim", None), int)}
        text_config = self.family.architecture.get_text_config()
        shape = ModelShape(text_config.hidden_size, attention_shape(text_config), sorted(sizes))
        kernels = select_kernels(self.device, self.dtype, shape)
        for reason in kernels.fallbacks:
            notice(f"Warning: {reason}")
        install_encoder_attention(self.model, kernels)
        return kernels

    def _frozen_copy(self) -> "Policy":
        original = copy.copy(self)
        shared = {id(weight): weight for weight in self.model.parameters() if not weight.requires_grad}
        original.model = copy.deepcopy(self.model, shared).requires_grad_(False)
        return original

    def _bans(self) -> Tensor:
        bans = torch.zeros(len(self.model.get_output_embeddings().weight), dtype=torch.int8)
        bans[self.end_ids] = BANNED_EARLY
        bans[[token for token in self.family.placeholder_ids if 0 <= token < len(bans)]] = BANNED
        bans[len(self.family.tokenizer) :] = BANNED
        return bans.to(self.device)
