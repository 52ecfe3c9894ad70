"""Modules that give a model from transformers a cache that can be exported.

`run.script()` pastes these definitions into the user's script, docstrings included.
"""

from typing import Any

import torch
from transformers import AttentionInterface, Cache, EncoderDecoderCache, StaticLayer
from transformers.pytorch_utils import Conv1D


def use_linear_layers(model: torch.nn.Module) -> None:
    """Replace each of GPT-2's `Conv1D` layers with a `Linear`, which quantisers take."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = torch.nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            linear.bias = layer.bias
            model.set_submodule(name, linear)


def add_cache(module: torch.nn.Module, name: str, cache: Any, shape: Any) -> None:
    """Register a buffer of `shape(heads, size)` for the keys and the values of each layer."""
    for at, layer in enumerate(cache.layers):
        for part, like in (("keys", layer.keys), ("values", layer.values)):
            zeros = torch.zeros(shape(like.size(1), like.size(3)))
            module.register_buffer(f"{name}_{part}_{at}", zeros, persistent=False)


def cache_of(module: torch.nn.Module, name: str) -> list[Any]:
    """The keys and the values of each layer, as `add_cache` registered them."""
    own = [each for key, each in module.named_buffers(recurse=False) if key.startswith(name)]
    return list(zip(own[::2], own[1::2], strict=True))


def static_cache(buffers: list[Any], filled: Any) -> Cache:
    """transformers' static cache on these buffers, with so many positions filled."""
    layers = []
    for keys, values in buffers:
        layer: Any = StaticLayer(keys.size(2))
        layer.keys, layer.values, layer.cumulative_length = keys, values, filled + 0
        layer.device, layer.is_initialized = keys.device, True
        layers.append(layer)
    return Cache(layers)


class LanguageModel(torch.nn.Module):
    """A causal language model with a static cache, as ExecuTorch's LLM runner calls it."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model = model
        # This matters only in training, and stops a quantised embedding from being fused.
        model.get_input_embeddings().padding_idx = None
        cache = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True).cache
        add_cache(self, "cache", cache, lambda heads, size: (1, heads, context, size))

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> Any:
        """The logits after the last of these tokens, which start at `cache_position[0]`."""
        cache = static_cache(cache_of(self, "cache"), cache_position[0])
        return self.model(input_ids, cache=cache, use_cache=True, logits_to_keep=1).logits


def llm_attention(layer: Any, query: Any, key: Any, value: Any, mask: Any, **given: Any) -> Any:
    """Update the cache in place and attend to its filled part, with ExecuTorch's own ops."""
    (keys, values), start = given["buffers"][layer.layer_idx], given["start"]
    torch.ops.llama.update_cache(key[0, :, :, None].contiguous(), keys, start)
    torch.ops.llama.update_cache(value[0, :, :, None].contiguous(), values, start)
    # Each key head is a batch of its own, so that its part of the cache is read in one run.
    query = query[0].unflatten(0, (key.size(1), -1)).transpose(1, 2).contiguous()
    scale = given.get("scaling")
    result = torch.ops.llama.custom_sdpa(query, keys, values, start, None, 0.0, True, scale)
    return result.transpose(0, 1).flatten(1, 2)[None], None


class LanguageModelWithLlmOps(torch.nn.Module):
    """A causal language model with `llm_attention`, as ExecuTorch's LLM runner calls it."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model = model
        # This matters only in training, and stops a quantised embedding from being fused.
        model.get_input_embeddings().padding_idx = None
        cache = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True).cache
        add_cache(self, "cache", cache, lambda heads, size: (heads, context, 1, size))
        AttentionInterface.register("executorch_llm", llm_attention)
        model.set_attn_implementation("executorch_llm")

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> Any:
        """The logits after the last of these tokens, which start at `cache_position[0]`."""
        return self.model(
            input_ids,
            position_ids=cache_position[:1] + torch.arange(input_ids.size(1))[None],
            use_cache=False,
            logits_to_keep=1,
            buffers=cache_of(self, "cache"),
            start=cache_position[0].item(),
        ).logits


class EncoderDecoder(torch.nn.Module):
    """An encoder-decoder whose `encode` fills the cross-attention cache that `decode` reads.

    `longest` bounds the encoder's output, where that varies in length.
    """

    def __init__(self, model: Any, source: Any, context: int, longest: int | None = None) -> None:
        super().__init__()
        self.model, self.longest = model, longest
        token = torch.zeros(1, 1, dtype=torch.long)
        cache = model(source, decoder_input_ids=token, use_cache=True).cache
        own, cross = cache.self_attention_cache, cache.cross_attention_cache
        self.room = longest or cross.layers[0].keys.size(2)
        add_cache(self, "cache", own, lambda heads, size: (1, heads, context, size))
        add_cache(self, "cross", cross, lambda heads, size: (1, heads, self.room, size))
        if longest:
            self.register_buffer("last_source", torch.zeros(1, dtype=torch.long), persistent=False)
        endings = (
            "EncDecAttention.k",
            "EncDecAttention.v",
            "encoder_attn.k_proj",
            "encoder_attn.v_proj",
        )
        self.projections = [name for name, _ in model.named_modules() if name.endswith(endings)]

    def encode(self, source: torch.Tensor) -> Any:
        """Run the encoder, keep what `decode` attends to, and return the encoder's output."""
        hidden = self.model.get_encoder()(source)[0]
        buffers = [each for pair in cache_of(self, "cross") for each in pair]
        for name, buffer in zip(self.projections, buffers, strict=True):
            new = self.model.get_submodule(name)(hidden)
            if self.longest:
                new = torch.nn.functional.pad(new, (0, 0, 0, self.room - hidden.size(1)))
            buffer.copy_(new.view(1, self.room, buffer.size(1), -1).transpose(1, 2))
        if self.longest:
            self.get_buffer("last_source").copy_(torch.full((1,), hidden.size(1) - 1))
        return hidden

    def decode(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> Any:
        """The logits after one token at this position."""
        own = static_cache(cache_of(self, "cache"), cache_position[0])
        cache = EncoderDecoderCache(own, static_cache(cache_of(self, "cross"), self.room))
        mask = None
        if self.longest:
            mask = torch.arange(self.room)[None] <= self.get_buffer("last_source")
        return self.model(
            # With the cache full, only the length of the encoder's output is read.
            encoder_outputs=(torch.empty(1, self.room, 1),),
            attention_mask=mask,
            decoder_input_ids=input_ids,
            cache=cache,
            use_cache=True,
        ).logits
