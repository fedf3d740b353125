"""Decoding ids: a model's steps over a KV cache, and the choice of each token. It needs torch alone."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from freetf.errors import UserError
from freetf.inference.batches import align_noise, left_pad, prior_inputs
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.precision import widen
from freetf.model.transformer import FreeTransformer, Output


@dataclass(frozen=True)
class Sampler:
    """The choice of a token: temperature, then top-k, then top-p. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"the temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k must be at least 1, or 0 for every token, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    @classmethod
    def of(
        cls, config: FreeTransformerConfig, temperature: float | None, top_k: int | None, top_p: float | None
    ) -> Self:
        """A sampler with the model's own `sampling` in place of each None. A `top_k` of 0 keeps all."""
        own = config.sampling or {}
        if temperature is None:
            temperature = own.get("temperature", 1.0)
            if temperature == 0 and (top_k, top_p) != (None, None):  # a greedy model would ignore them
                temperature = 1.0
        top_k = own.get("top_k") if top_k is None else top_k
        top_p = own.get("top_p") if top_p is None else top_p
        return cls(temperature, top_k or None, None if top_p == 1 else top_p)

    def __call__(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Tokens (B, 1) from logits (B, vocab), by inverting the distribution at `noise` (B, 1) in (0, 1)."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        order = None
        if self.top_k is not None or self.top_p is not None:
            logits, order = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # Only a very low temperature needs float64. The sums always do, or they would lose the rare tokens.
        logits = logits.double() if self.temperature < 0.01 else widen(logits)
        probabilities = torch.softmax(logits / self.temperature, -1).double()
        if self.top_p is not None:
            probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        cumulative = probabilities.cumsum_(-1)
        chosen = torch.searchsorted(cumulative, noise * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        return chosen if order is None else order.gather(1, chosen)


class Decoder:
    """A batch's KV cache and decoding steps. `noise` (B, positions, H) decides each position's latent.

    A model with modes ignores the noise, and takes each row's `code` at this `strength`.
    For a model in eval mode on a GPU, steps after the first replay a CUDA graph.
    """

    def __init__(
        self,
        model: FreeTransformer,
        prompts: Sequence[Sequence[int]],
        steps: int,
        noise: Tensor,
        prior_prompt: bool = False,
        code: Sequence[int] | None = None,
        strength: float = 1.0,
    ) -> None:
        self.model = model
        tokens, mask = left_pad(prompts, model.device)
        width = tokens.shape[1]
        # Collectives cannot be captured, and a training run has no memory to spare for a graph's own pool.
        # Nor may the weights that FSDP gathers be inference tensors.
        self._alone = not (model.training or hasattr(model, "unshard"))
        self.cache = KVCache(width + steps, static=tokens.is_cuda and self._alone)
        self._noise = align_noise(noise, [len(prompt) for prompt in prompts], width + steps).to(model.device)
        self.codes = tokens.new_zeros(len(tokens), width + steps)  # aligned with the cache
        self._code, self._strength = None if code is None else tokens.new_tensor(code).unsqueeze(1), strength
        drawn = {"noise": self._noise[:, :width], "draw_from": "prior" if prior_prompt else "prompt"}
        latents = self._mode_inputs(tokens) or drawn
        self.prefill: Output = model(tokens, mask=mask, cache=self.cache, last=1, **latents)
        self.codes[:, :width] = self.prefill.codes
        self._slot = self.width = width
        self._graph: torch.cuda.CUDAGraph | None = None

    def step(self, tokens: Tensor) -> Tensor:
        """Reads tokens (B, 1), and returns the logits (B, 1, vocab) of the next ones."""
        at = slice(self._slot, self._slot + 1)
        self._slot += 1
        if not self.cache.static or self._slot == self.width + 1:  # the first step warms the kernels up
            with torch.inference_mode() if self._alone and not self.cache.static else nullcontext():
                out = self._read(tokens, self._noise[:, at])
        else:
            out = self._replay(tokens, self._noise[:, at])
        assert out.logits is not None
        self.codes[:, at] = out.codes
        return out.logits

    def _read(self, tokens: Tensor, noise: Tensor) -> Output:
        latents = self._mode_inputs(tokens) or prior_inputs(self.model.config, noise)
        return self.model(tokens, cache=self.cache, **latents)

    def _mode_inputs(self, tokens: Tensor) -> dict[str, Any]:
        """`forward`'s arguments for the rows' codes, if the model has modes."""
        if self._code is None:
            return {}
        return {"codes": self._code.expand_as(tokens), "strength": self._strength}

    def _replay(self, tokens: Tensor, noise: Tensor) -> Output:
        with torch.cuda.device(tokens.device):
            if self._graph is None:
                self._inputs = tokens.clone(), noise.clone()
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    self._graph, stream=_capture_stream(tokens.device), capture_error_mode="thread_local"
                ):
                    self._output = self._read(*self._inputs)
            self._inputs[0].copy_(tokens)
            self._inputs[1].copy_(noise)
            self._graph.replay()
        return self._output


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """A CUDA stream for this device; torch's default one belongs to whichever captured first."""
    return torch.cuda.Stream(device)
