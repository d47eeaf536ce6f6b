"""The layers of Gemma 3 and 4: sliding windows, images whose tokens see each other, and a norm after every block."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from mmrl.models.layers.llama import rotary_embedding
from mmrl.models.layers.stack import LayerShapes, LayerStack, Mixer, PackedTokens, attention_shape, only, run_layer
from mmrl.models.shortcuts import use_rms_norm
from mmrl_kernels.elementwise import Elementwise, Rotary, rotate
from mmrl_kernels.paged_cache import AttentionShape

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_KeysAndValues = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _LayerInputs:
    """All that a layer reads besides the hidden states."""

    rotary: Rotary
    mixer: Mixer
    ahead: Tensor | None
    read: Tensor | None
    elementwise: Elementwise


class Gemma3Layers(LayerStack):
    has_zero_centred_norms: ClassVar[bool] = True

    def __init__(self, text_config: Any) -> None:
        super().__init__(text_config)
        self.shapes = LayerShapes({number: self._shape(number) for number in range(text_config.num_hidden_layers)})

    @classmethod
    def can_run(cls, text_config: Any) -> bool:
        has_causal_text = text_config.use_bidirectional_attention in (None, False, "vision")
        return has_causal_text and set(text_config.layer_types) <= {_SLIDING, _FULL}

    def install_shortcuts(self, decoder: Any, elementwise: Elementwise) -> None:
        for module in decoder.modules():
            if type(module) is type(decoder.norm) and hasattr(module, "weight"):
                use_rms_norm(module, elementwise, self.text_config.rms_norm_eps, self.has_zero_centred_norms)

    def run(self, decoder: Any, tokens: PackedTokens, elementwise: Elementwise) -> Tensor:
        media = tokens.media
        # A placeholder's id may lie outside the embeddings.
        ids = tokens.ids.index_fill(0, media.tokens, self.text_config.pad_token_id or 0) if media else tokens.ids
        hidden: Tensor = decoder.embed_tokens(ids)
        if media:
            hidden = hidden.index_copy(0, media.tokens, media.features[0])
        kinds = self.text_config.layer_types
        rotaries = {kind: rotary_embedding(decoder, hidden, tokens.position_ids, kind) for kind in set(kinds)}
        ahead = _rest_of_picture(media.tokens, len(ids)) if media else None
        embeddings = self._layer_embeddings(decoder, ids, hidden)
        kept: dict[int | None, _KeysAndValues] = {}
        for number, (layer, kind) in enumerate(zip(decoder.layers, kinds, strict=True)):
            inputs = _LayerInputs(
                rotary=rotaries[kind],
                mixer=tokens.mixer,
                ahead=ahead if kind in self._kinds_that_see_whole_pictures() else None,
                read=tokens.read if number == len(kinds) - 1 else None,
                elementwise=elementwise,
            )
            borrowed = kept.get(self.shapes.key_sources.get(number))
            hidden, made = run_layer(self._layer, layer, hidden, embeddings[number], borrowed, inputs)
            if number in self.shapes.key_sources.values():
                kept[number] = made
        normed: Tensor = decoder.norm(hidden)
        return normed

    def _layer(
        self,
        layer: Any,
        hidden: Tensor,
        embedding: Tensor | None,
        borrowed: _KeysAndValues | None,
        inputs: _LayerInputs,
    ) -> tuple[Tensor, _KeysAndValues]:
        attention = layer.self_attn
        normed = layer.input_layernorm(hidden)
        query = attention.q_norm(attention.q_proj(normed).view(len(normed), -1, attention.head_dim))
        query = rotate(query, inputs.rotary, inputs.elementwise)
        if borrowed:
            key, value = borrowed
        else:
            key, value = self._keys_and_values(attention, normed)
            key = rotate(attention.k_norm(key), inputs.rotary, inputs.elementwise)
        # A layer that borrows its keys goes by the lender's number, so that a cache holds them once.
        number = self.shapes.key_sources.get(attention.layer_idx, attention.layer_idx)
        attended = inputs.mixer.attend(number, query, key, value, attention.scaling, inputs.ahead).flatten(1)
        update = layer.post_attention_layernorm(attention.o_proj(only(inputs.read, attended)))
        hidden = only(inputs.read, hidden) + update
        hidden = self._second_half(layer, hidden, None if embedding is None else only(inputs.read, embedding))
        return hidden, (key, value)

    def _shape(self, number: int) -> AttentionShape:
        is_sliding = self.text_config.layer_types[number] == _SLIDING
        window = self.text_config.sliding_window if is_sliding else None
        return replace(attention_shape(self.text_config, number), window=window)

    def _kinds_that_see_whole_pictures(self) -> Collection[str]:
        return _SLIDING, _FULL

    def _layer_embeddings(self, decoder: Any, ids: Tensor, hidden: Tensor) -> list[Tensor | None]:
        """Returns each layer's own embedding of the tokens, which only the small Gemma 4 models have."""
        return [None] * len(decoder.layers)

    def _keys_and_values(self, attention: Any, normed: Tensor) -> _KeysAndValues:
        """Returns the keys before their norm, and the finished values."""
        heads = len(normed), -1, attention.head_dim
        return attention.k_proj(normed).view(heads), attention.v_proj(normed).view(heads)

    def _second_half(self, layer: Any, hidden: Tensor, embedding: Tensor | None) -> Tensor:
        output: Tensor = hidden + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(hidden)))
        return output


class Gemma4Layers(Gemma3Layers):
    """Adds wider heads in the full layers, borrowed keys, an embedding for each layer, experts and capped logits."""

    has_zero_centred_norms = False

    def __init__(self, text_config: Any) -> None:
        super().__init__(text_config)
        self.logit_cap = text_config.final_logit_softcapping
        kinds = text_config.layer_types
        lenders = len(kinds) - text_config.num_kv_shared_layers
        last_of_kind = {kind: number for number, kind in enumerate(kinds[:lenders])}
        key_sources = {number: last_of_kind[kinds[number]] for number in range(lenders, len(kinds))}
        self.shapes = replace(self.shapes, key_sources=key_sources)

    def _kinds_that_see_whole_pictures(self) -> Collection[str]:
        return [_SLIDING] if self.text_config.use_bidirectional_attention == "vision" else []

    def _layer_embeddings(self, decoder: Any, ids: Tensor, hidden: Tensor) -> list[Tensor | None]:
        if not getattr(self.text_config, "hidden_size_per_layer_input", 0):
            return super()._layer_embeddings(decoder, ids, hidden)
        return list(decoder.project_per_layer_inputs(hidden, decoder.get_per_layer_inputs(ids, None)).unbind(1))

    def _keys_and_values(self, attention: Any, normed: Tensor) -> _KeysAndValues:
        heads = len(normed), -1, attention.head_dim
        key = attention.k_proj(normed).view(heads)
        value = key if attention.v_proj is None else attention.v_proj(normed).view(heads)
        return key, attention.v_norm(value)

    def _second_half(self, layer: Any, hidden: Tensor, embedding: Tensor | None) -> Tensor:
        update = layer.mlp(layer.pre_feedforward_layernorm(hidden))
        if hasattr(layer, "experts"):
            _, shares, chosen = layer.router(hidden)
            routed = layer.experts(layer.pre_feedforward_layernorm_2(hidden), chosen, shares)
            update = layer.post_feedforward_layernorm_1(update) + layer.post_feedforward_layernorm_2(routed)
        hidden = hidden + layer.post_feedforward_layernorm(update)
        if embedding is not None:
            gated = layer.act_fn(layer.per_layer_input_gate(hidden)) * embedding
            hidden = hidden + layer.post_per_layer_input_norm(layer.per_layer_projection(gated))
        output: Tensor = hidden * layer.layer_scalar
        return output


def _rest_of_picture(placeholders: Tensor, token_count: int) -> Tensor:
    """Counts, for each token, the later tokens of its picture. A picture is an unbroken run of placeholders."""
    ranks = torch.arange(len(placeholders), device=placeholders.device)
    text_before = placeholders - ranks  # the same for all tokens of a picture
    ends = torch.searchsorted(text_before, text_before, right=True)
    return placeholders.new_zeros(token_count).index_copy_(0, placeholders, ends - 1 - ranks)
