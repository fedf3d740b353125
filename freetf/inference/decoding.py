"""Running a model forward one token at a time, over a KV cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from freetf.inference.batches import prior_inputs, prompt_inputs
from freetf.model.cache import KVCache
from freetf.model.transformer import FreeTransformer, Output


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Tokens (B, longest), and their mask unless the rows are even."""
    longest = max(map(len, rows))
    tokens = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows], device=device)
    if all(len(row) == longest for row in rows):
        return tokens, None
    padding = torch.tensor([[longest - len(row)] for row in rows], device=device)
    return tokens, torch.arange(longest, device=device) >= padding


def align_noise(noise: Tensor, lengths: Sequence[int], slots: int) -> Tensor:
    """Noise (B, positions, H) to (B, slots, H), for left-padded rows of these `lengths`."""
    padding = max(lengths) - torch.tensor(lengths).unsqueeze(1)
    positions = (torch.arange(slots) - padding).clamp(0, noise.shape[1] - 1)
    return noise[torch.arange(len(lengths)).unsqueeze(1), positions]


class Decoder:
    """A batch in mid-generation. `noise` (B, positions, H) decides each position's latent, once.

    For a model in eval mode on a GPU, steps after the first replay a CUDA graph.
    """

    def __init__(
        self,
        model: FreeTransformer,
        prompts: Sequence[Sequence[int]],
        steps: int,
        noise: Tensor,
        prior_prompt: bool = False,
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
        latents = (prior_inputs if prior_prompt else prompt_inputs)(model.config, self._noise[:, :width])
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
        return self.model(tokens, cache=self.cache, **prior_inputs(self.model.config, noise))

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
    """torch's default one belongs to whichever device captured first."""
    return torch.cuda.Stream(device)
