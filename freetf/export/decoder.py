"""A stored model as a plain decoder under transformers' names, and the vectors of its codes."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from freetf.export.check import read_state, streamed_model
from freetf.export.family import find_family
from freetf.export.prompting import Prompting, describe_prompting
from freetf.model.config import FreeTransformerConfig
from freetf.model.layers import tied_head_scale
from freetf.model.modes import Modes
from freetf.model.transformer import is_latent
from freetf.weights.description import read_description
from freetf.weights.folder import require_fit
from freetf.weights.llama import llama_names
from freetf.weights.loading import open_weights
from freetf.weights.tensors import LazyTensor, Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass
class Report:
    """What a format's writer has to say about its files."""

    usage: str  # Markdown for the card, with no local path
    lines: list[str]  # for the terminal


@dataclass
class Decoder:
    """A model with no latent but, perhaps, a constant vector for each code."""

    family: str  # transformers' `model_type`
    config: FreeTransformerConfig  # with no latent and a full embedding
    tensors: Weights  # in float32; a tied head is left out
    vectors: Tensor | None  # (K, d), at `strength`
    block: int | None  # a vector is added to the stream before this block
    prompting: Prompting
    stored_config: FreeTransformerConfig
    stored: Weights  # as `freetf.load` reads them
    strength: float
    code: int | None = None  # the one that is built into the tensors

    def with_code(self, code: int) -> "Decoder":
        """The decoder with one code built in: as the last bias before its block, or in the embedding."""
        assert self.vectors is not None and self.block is not None
        vector, tensors, family = self.vectors[code], dict(self.tensors), self.family
        if self.block == 0:
            name, config = EMBEDDING, replace(self.config, tie_embeddings=False)
            tensors.setdefault(HEAD, tensors[EMBEDDING])
        else:
            name = f"model.layers.{self.block - 1}.mlp.down_proj.bias"
            config, tensors = replace(self.config, mlp_bias=True), with_biases(tensors, ".mlp.")
            family = "llama" if family in ("qwen2", "mistral") else family
        before = tensors[name]
        tensors[name] = LazyTensor(before.shape, lambda: before.read() + vector)
        return replace(
            self, family=family, config=config, tensors=tensors, vectors=None, block=None, code=code
        )

    @torch.no_grad()
    def logits(self, ids: list[int], code: int | None = None) -> Tensor:
        """freetf's own logits (T, vocab) from the stored weights, which owe nothing to `tensors`."""
        tokens, code = torch.tensor([ids]), self.code if code is None else code
        codes = None if code is None else torch.full_like(tokens, code)
        model = streamed_model(self.stored_config, self.stored)
        return model(tokens, codes=codes, strength=self.strength).logits[0]


def open_decoder(source: Path, strength: float = 1.0) -> Decoder:
    """The decoder in a model folder or checkpoint that has passed `require_exportable`."""
    config, tokenizer = read_description(source)
    prompting, stored = describe_prompting(config, tokenizer), open_weights(source)
    require_fit(config, stored, source)
    weights = {name: weight for name, weight in stored.items() if not is_latent(name)}
    if config.embedding_rank is not None:
        weights = _multiplied_out(weights, config)
    return Decoder(
        family=find_family(config),
        config=replace(config, latent_bits=0, embedding_rank=None),
        tensors=_renamed(weights),
        vectors=_vectors(config, stored, strength) if config.has_modes else None,
        block=config.injection_layer,
        prompting=prompting,
        stored_config=config,
        stored=stored,
        strength=strength,
    )


def with_biases(tensors: Weights, part: str) -> Weights:
    """The tensors, and a bias of zeros for each projection that has `part` in its name and lacks one."""
    zeros = {
        name.removesuffix("weight") + "bias": LazyTensor(
            matrix.shape[:1], partial(torch.zeros, matrix.shape[0])
        )
        for name, matrix in tensors.items()
        if part in name and name.endswith("_proj.weight")
    }
    return zeros | tensors


@torch.no_grad()
def _vectors(config: FreeTransformerConfig, weights: Weights, strength: float) -> Tensor:
    with torch.device("meta"):
        modes = Modes(config)
    modes.load_state_dict(read_state(modes, "modes", weights), assign=True)
    return modes.vectors(strength)


def _multiplied_out(weights: Weights, config: FreeTransformerConfig) -> Weights:
    """The weights with the embedding's two factors as one table."""
    plain, root = dict(weights), math.sqrt(config.d_model)
    a, b = (plain.pop(f"embedding.{factor}.weight") for factor in "AB")
    shape = (config.vocab_size, config.d_model)
    plain["embedding.weight"] = LazyTensor(shape, lambda: a.read().float() @ (b.read().float().T * root))
    if config.tie_embeddings:  # the head is that table times a number, which the last norm can take
        norm, gain = weights["norm.weight"], tied_head_scale(config.d_model, a.shape[1]) / root
        plain["norm.weight"] = LazyTensor(norm.shape, lambda: norm.read().float() * gain)
    return plain


def _renamed(weights: Weights) -> Weights:
    """The weights under transformers' names. A matrix that stacks two of theirs is cut in halves."""

    def read(weight: LazyTensor, parts: int, index: int) -> Tensor:
        return weight.read().chunk(parts)[index].float()

    renamed = {}
    for ours, weight in weights.items():
        for index, name in enumerate(names := llama_names(ours)):
            shape = (weight.shape[0] // len(names), *weight.shape[1:])
            tensor = LazyTensor(shape, partial(read, weight, len(names), index))
            renamed[name if name == HEAD else f"model.{name}"] = tensor
    return renamed
