"""A block of your own, in a run that stops, resumes and is loaded again: python examples/own_block.py

Further arguments are those of `freetf train`, such as
trainer=fsdp trainer.devices=2 trainer.compile=true trainer.activation_checkpointing=true
"""

import sys
from typing import Any

import torch

import freetf


class RippleBlock(freetf.Block):
    """Adds a gated periodic function of the stream. The gate starts closed."""

    def __init__(self, config: freetf.FreeTransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.gate = torch.nn.Parameter(torch.zeros(config.d_model))
        self.frequencies = torch.nn.Buffer(torch.randn(config.d_model))  # random, but decided by the seed

    def forward(self, x: torch.Tensor, context: Any, source: torch.Tensor | None = None) -> torch.Tensor:
        x = super().forward(x, context, source)
        return x + (self.gate * torch.sin(self.frequencies * x)).to(x.dtype)


class RippleTransformer(freetf.FreeTransformer):
    block_class = RippleBlock


if __name__ == "__main__":
    settings = ["model=free_tiny", "data=synthetic", "train.steps=6", "train.val_tokens=512", "logger=none"]
    settings += sys.argv[1:]
    freetf.train([*settings, "train.stop_at=3"], "runs/ripple", model=RippleTransformer)
    freetf.train(settings, "runs/ripple", model=RippleTransformer)  # resumes, and writes runs/ripple/model

    # A folder never imports code, so `load` needs the class.
    model, tokenizer = freetf.load("runs/ripple", model_class=RippleTransformer)
    print("The first gate has opened to", model.get_parameter("blocks.0.gate").abs().mean().item())
    print(freetf.generate(model, tokenizer, "K>", max_new_tokens=20, seed=0)[0].text)
