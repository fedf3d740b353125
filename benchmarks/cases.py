"""The things that are measured.

`python -m benchmarks.cases NAME` runs one, for a turn at each line of input, and prints its result as JSON.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from benchmarks import models
from benchmarks.measure import CUDA, DEVICE, SMALL, Result, peak_memory, peak_tensor_memory, timed
from benchmarks.processes import paused, wait_for_turn
from benchmarks.script import Script
from freetf.model.config import FreeTransformerConfig
from freetf.model.cost import flops_per_token
from freetf.model.latent import BinaryMapper, LatentTable
from freetf.model.ops import linear_cross_entropy
from freetf.model.precision import autocast
from freetf.model.transformer import FreeTransformer

GROUPED = replace(SMALL, latent_groups=4)
LARGE_BATCH, LARGE_MICRO_BATCH, LARGE_LENGTH = 32, 8, 2048


def large(**changes: Any) -> FreeTransformerConfig:
    from freetf.runs.overrides import read_run_config

    preset = read_run_config(["model=free_1_5b"])[0].model
    return FreeTransformerConfig(**preset | changes, max_seq_len=LARGE_LENGTH)


def train(
    build: Callable[[FreeTransformerConfig], models.Trainable],
    config: FreeTransformerConfig,
    rows: int = 8,
    micro_rows: int = 8,
) -> Result:
    """A bare loop of whole optimizer steps on random tokens, with clipping and fused AdamW."""
    with DEVICE:
        model, loss = build(config)
        ids = torch.randint(config.vocab_size, (rows, config.max_seq_len + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        for part in ids.split(micro_rows):
            with autocast(DEVICE):
                value = loss(part) * (micro_rows / rows)
            value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    while True:
        try:
            seconds = timed(step, 2)
            break
        except torch.OutOfMemoryError:  # each model gets the largest micro-batch that fits
            if (micro_rows := micro_rows // 2) == 0:
                raise
            torch.cuda.reset_peak_memory_stats()
    return Result(seconds, rows * config.max_seq_len, peak_memory(), f"micro-batches of {micro_rows}" * CUDA)


def train_large(build: Callable[[FreeTransformerConfig], models.Trainable], **changes: Any) -> Result:
    from freetf.model.cost import peak_flops

    config = large(**changes)
    result = train(build, config, LARGE_BATCH, LARGE_MICRO_BATCH)
    if peak := peak_flops(DEVICE):
        rate = flops_per_token(config, LARGE_LENGTH) * result.tokens / statistics.median(result.seconds)
        result.note += f", MFU {rate / peak:.1%}"
    return result


def bare_loop() -> Result:
    """With the script's allocator settings, so that they cannot hide what the script adds."""
    from freetf.runs.allocator import keep_freed_memory

    keep_freed_memory()
    return train(models.freetf, GROUPED)


def like_the_loop() -> list[str]:
    """The overrides that give `scripts/train.py` the bare loop's model, batch and optimizer."""
    if CUDA:
        sizes = [f"train.batch_size={LARGE_BATCH}", f"train.micro_batch_size={LARGE_MICRO_BATCH}"]
        return ["model=free_1_5b", f"data.seq_len={LARGE_LENGTH}", *sizes]
    sizes = [f"model.{key}={json.dumps(value)}" for key, value in asdict(GROUPED).items() if key != "eos_id"]
    return [*sizes, "optimizer=adamw", "train.batch_size=8", "data.seq_len=256"]


def script_in_turns() -> Result:
    with Script(like_the_loop()) as script:
        script.steps(2)

        def my_turn() -> bool:
            with paused(script.pid):
                return wait_for_turn()

        seconds = [script.steps(1)[0] for _ in iter(my_turn, False)]
        return Result(seconds, script.records()[0]["tokens"])


def script_unpaused() -> Result:
    """A pause would count as waiting for data."""
    with Script(like_the_loop()) as script:
        seconds, records = script.steps(6 if CUDA else 12)[2:], script.records()
    while wait_for_turn():  # it has had its one long turn
        pass
    note = f"waits {statistics.mean(r['train/data_wait'] for r in records[2:]):.2%} for data"
    if "train/mfu" in records[-1]:
        note += f", MFU {statistics.median(r['train/mfu'] for r in records[2:]):.1%}"
    return Result(seconds, records[0]["tokens"], 1e9 * records[-1].get("train/peak_memory_gb", 0), note)


def start_up() -> Result:
    def first_step() -> None:
        with Script([]) as script:
            script.steps(1)

    subprocess.run([sys.executable, "-m", "freetf", "prepare"], check=True, capture_output=True)
    return Result(timed(first_step, 0))


def show_help() -> Result:
    command = [sys.executable, "-m", "freetf", "--help"]
    return Result(timed(lambda: subprocess.run(command, check=True, capture_output=True), 0))


def latent(dense: bool, tokens: int = 2048) -> Result:
    """Mapper and table, forward and backward, at H = 16."""
    with DEVICE:
        mapper, table = BinaryMapper(16, 256), LatentTable(FreeTransformerConfig())
        torch.nn.init.normal_(table.weight)
        features, upstream = torch.randn(2, tokens, 256)

    def step() -> None:
        if dense:
            rows = mapper(features)[0] @ table.weight
        else:
            logits = mapper.bit_logits(features)
            rows = table(mapper.draw(logits), logits)
        torch.autograd.grad(rows, [table.weight, *mapper.parameters()], upstream)

    seconds = timed(step, int(tokens <= 2048))
    return Result(seconds, tokens, peak_tensor_memory(step))


def loss(tokens: int) -> Result:
    """Cross-entropy over 131,072 tokens of vocabulary, forward and backward, at width 64."""
    with DEVICE:
        features, weight = (
            torch.randn(tokens, 64, requires_grad=True),
            torch.randn(2**17, 64, requires_grad=True),
        )
        targets = torch.randint(2**17, (tokens,))

    def step() -> None:
        torch.autograd.grad(linear_cross_entropy(features, weight, targets, False)[0], [features, weight])

    return Result(timed(step, 0), tokens, peak_tensor_memory(step))


def generation(ours: bool, rows: int) -> Result:
    """128 sampled tokens after a prompt of 32."""
    config = large() if CUDA else SMALL
    with DEVICE:
        model: Any = FreeTransformer(config) if ours else models.llama(config)[0]
        prompts = torch.randint(256, (rows, 32))
    model.eval().to(torch.bfloat16 if CUDA else torch.float32)
    if ours:
        from tokenizers import Tokenizer
        from tokenizers.models import WordLevel

        from freetf.inference.generation import generate

        tokenizer = Tokenizer(WordLevel({str(i): i for i in range(config.vocab_size)}))
        call = partial(generate, model, tokenizer, prompts.tolist(), max_new_tokens=128)
    else:
        call = partial(model.generate, prompts, max_new_tokens=128, do_sample=True, top_k=0, pad_token_id=0)
    return Result(timed(call, 1), rows * 128, peak_memory())


CASES: dict[str, Callable[[], Result]] = {
    "freetf, one group": partial(train, models.freetf, SMALL),
    "freetf, four groups": partial(train, models.freetf, GROUPED),
    "x-transformers": partial(train, models.x_transformers, SMALL),
    "free-transformer": partial(train, models.free_transformer, SMALL),
    "Llama": partial(train, models.llama, SMALL),
    "freetf 1.5B": partial(train_large, models.freetf),
    "baseline 1.5B": partial(train_large, models.freetf, latent_bits=0),
    "Llama 1.5B": partial(train_large, models.llama, latent_bits=0),
    "Llama 1.5B, compiled": partial(train_large, models.compiled_llama, latent_bits=0),
    "bare loop": bare_loop,
    "train.py": script_in_turns,
    "train.py, unpaused": script_unpaused,
    "latent": partial(latent, False),
    "latent, dense": partial(latent, True),
    "latent, 10x tokens": partial(latent, False, 20480),
    "loss": partial(loss, 512),
    "loss, 10x tokens": partial(loss, 5120),
    **{f"generate {rows}": partial(generation, True, rows) for rows in (1, 16)},
    **{f"Llama generate {rows}": partial(generation, False, rows) for rows in (1, 16)},
    "start to first step": start_up,
    "freetf --help": show_help,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(asdict(CASES[sys.argv[1]]())))
