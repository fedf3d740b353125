"""The things that are measured.

`python -m benchmarks.cases NAME` runs one, for a turn at each line of input, and prints its result as JSON.
The cases of `benchmarks.gpu` need torch alone, so any other package is imported where it is used.
"""

import json
import math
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
from benchmarks.processes import Skipped, paused, wait_for_turn
from benchmarks.script import Script
from benchmarks.workloads import WORKLOADS, Workload
from freetf.config.schema import NO_KEYS, RunConfig, TrainConfig
from freetf.data.config import DataConfig
from freetf.devices import is_out_of_memory
from freetf.inference.decoding import Decoder, Sampler
from freetf.model.config import FreeTransformerConfig
from freetf.model.cost import flops_per_token, peak_flops
from freetf.model.latent import BinaryMapper, LatentTable
from freetf.model.ops import linear_cross_entropy
from freetf.model.precision import autocast, resolve_precision
from freetf.model.transformer import FreeTransformer
from freetf.runs.memory import estimate_memory

GROUPED = replace(SMALL, latent_groups=4)
LARGE = WORKLOADS["1.5B"]
PROMPT, NEW_TOKENS = 32, 128
LEFT_FREE = 4e9  # bytes of a GPU, for the tests that `benchmarks.gpu` runs meanwhile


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
    optimizer, norms = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []

    def step() -> None:
        optimizer.zero_grad()
        for part in ids.split(micro_rows):
            with autocast(DEVICE):
                value = loss(part) * (len(part) / rows)
            value.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()

    while len(norms) < 2:  # the second step is the first to hold the optimizer's state throughout
        try:
            step()
        except RuntimeError as error:  # each model gets the largest micro-batch that fits
            if not is_out_of_memory(error) or (micro_rows := micro_rows // 2) == 0:
                raise
            norms.clear()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()  # compiling tries kernels out on tensors of its own
    seconds = timed(step, 0)
    if not torch.stack(norms).isfinite().all():
        raise FloatingPointError(f"the gradient's norms are {torch.stack(norms).tolist()}")
    note = f"micro-batches of {micro_rows}" * CUDA
    return Result(seconds, rows * config.max_seq_len, peak_memory(), note, micro_rows=micro_rows)


def estimate(work: Workload, micro_rows: int) -> float:
    """The bytes that a dry run predicts for freetf."""
    settings = RunConfig(
        data=DataConfig(seq_len=work.config.max_seq_len),
        train=TrainConfig(batch_size=work.rows, micro_batch_size=micro_rows),
    )
    return sum(estimate_memory(work.config, settings, 1, 1, CUDA).values())


def first_micro_rows(work: Workload, room: float) -> int:
    """The micro-batch to try first in so many bytes. Each that runs out of memory costs a compilation."""
    rows = work.micro_rows
    while (needed := estimate(work, rows)) > room:
        if (rows := rows // 2) == 0:
            raise Skipped(f"needs about {needed / 1e9:.0f} GB, and there is room for {room / 1e9:.0f} GB")
    return rows


def train_workload(build: Callable[[FreeTransformerConfig], models.Trainable], work: Workload) -> Result:
    room = math.inf
    if CUDA:
        free, total = torch.cuda.mem_get_info()
        room = max(free - LEFT_FREE, free / 2)
        torch.cuda.set_per_process_memory_fraction(room / total)
    result = train(build, work.config, work.rows, first_micro_rows(work, room))
    result.flops = flops_per_token(work.config, work.config.max_seq_len) * result.tokens
    result.peak_flops = peak_flops(DEVICE) or 0.0
    if CUDA and build is models.freetf:
        result.note += f", estimated {estimate(work, result.micro_rows) / 1e9:.1f} GB"
    return result


def bare_loop() -> Result:
    """With the script's allocator settings, so that they cannot hide what the script adds."""
    from freetf.process import keep_freed_memory

    keep_freed_memory()
    return train(models.freetf, GROUPED)


def like_the_loop() -> list[str]:
    """The overrides that give `scripts/train.py` the bare loop's model, batch and optimizer."""
    if CUDA:
        sizes = [f"train.batch_size={LARGE.rows}", f"train.micro_batch_size={LARGE.micro_rows}"]
        return [f"model={LARGE.recipe}", f"data.seq_len={LARGE.config.max_seq_len}", *sizes]
    fields = {key: value for key, value in asdict(GROUPED).items() if key not in NO_KEYS}
    sizes = [f"model.{key}={json.dumps(value)}" for key, value in fields.items()]
    return [*sizes, "optimizer=adamw", "train.batch_size=8", "data.seq_len=256", "trainer.precision=fp32"]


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


def generation(ours: bool, rows: int, config: FreeTransformerConfig) -> Result:
    """Sampled tokens after a prompt, by each library's `generate`."""
    model, prompts = _for_inference(FreeTransformer if ours else lambda c: models.llama(c)[0], config, rows)
    count = min(NEW_TOKENS, config.max_seq_len - PROMPT)
    if ours:
        from tokenizers import Tokenizer
        from tokenizers.models import WordLevel

        from freetf.inference.generation import generate

        tokenizer = Tokenizer(WordLevel({str(i): i for i in range(config.vocab_size)}))
        call = partial(generate, model, tokenizer, prompts.tolist(), max_new_tokens=count)
    else:
        call = partial(model.generate, prompts, max_new_tokens=count, do_sample=True, top_k=0, pad_token_id=0)
    return Result(timed(call, 1), rows * count, peak_memory())


def decoding(rows: int, config: FreeTransformerConfig) -> Result:
    """The loop within `freetf.generate`, which needs no tokenizer: prefill, graph capture and sampling."""
    model, prompts = _for_inference(FreeTransformer, config, rows)
    count, sample = min(NEW_TOKENS, config.max_seq_len - PROMPT), Sampler()
    noise, draws = torch.rand(rows, PROMPT + count, config.latent_bits), torch.rand(count, rows, 1).to(DEVICE)

    @torch.no_grad()
    def call() -> None:
        decoder = Decoder(model, prompts.tolist(), count - 1, noise)
        logits = decoder.prefill.logits
        assert logits is not None
        for step in range(count):
            tokens = sample(logits[:, -1], draws[step])
            tokens.tolist()  # `generate` too waits for each token, to see whether it ends the text
            if step < count - 1:
                logits = decoder.step(tokens)
        if not logits.isfinite().all():
            raise FloatingPointError("the logits are not finite")

    return Result(timed(call, 1), rows * count, peak_memory())


def _for_inference(build: Callable, config: FreeTransformerConfig, rows: int) -> tuple[Any, torch.Tensor]:
    """A model in the device's own precision, and prompts without the id 0, which is transformers' padding."""
    with DEVICE:
        model, prompts = build(config), torch.randint(1, 256, (rows, PROMPT))
    model.eval().to(torch.bfloat16 if resolve_precision(DEVICE) == "bf16" else torch.float32)
    if CUDA:
        torch.cuda.reset_peak_memory_stats()  # it was built in float32
    return model, prompts


def workload_cases(size: str) -> dict[str, Callable[[], Result]]:
    work = WORKLOADS[size]
    return {
        f"freetf {size}": partial(train_workload, models.freetf, work),
        f"baseline {size}": partial(train_workload, models.freetf, work.baseline),
        f"modes {size}": partial(train_workload, models.freetf, work.modes),
        f"Llama {size}": partial(train_workload, models.llama, work.baseline),
        f"Llama {size}, compiled": partial(train_workload, models.compiled_llama, work.baseline),
        **{f"decode {size}, batch {n}": partial(decoding, n, work.config) for n in (1, 16)},
        **{f"Llama decode {size}, batch {n}": partial(generation, False, n, work.config) for n in (1, 16)},
    }


GENERATING = LARGE.config if CUDA else SMALL
CASES: dict[str, Callable[[], Result]] = {
    "freetf, one group": partial(train, models.freetf, SMALL),
    "freetf, four groups": partial(train, models.freetf, GROUPED),
    "x-transformers": partial(train, models.x_transformers, SMALL),
    "free-transformer": partial(train, models.free_transformer, SMALL),
    "Llama": partial(train, models.llama, SMALL),
    **{name: case for size in WORKLOADS for name, case in workload_cases(size).items()},
    "bare loop": bare_loop,
    "train.py": script_in_turns,
    "train.py, unpaused": script_unpaused,
    "latent": partial(latent, False),
    "latent, dense": partial(latent, True),
    "latent, 10x tokens": partial(latent, False, 20480),
    "loss": partial(loss, 512),
    "loss, 10x tokens": partial(loss, 5120),
    **{f"generate {rows}": partial(generation, True, rows, GENERATING) for rows in (1, 16)},
    **{f"Llama generate {rows}": partial(generation, False, rows, GENERATING) for rows in (1, 16)},
    "start to first step": start_up,
    "freetf --help": show_help,
}


def run_case(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    return asdict(CASES[name]())


if __name__ == "__main__":
    print(json.dumps(run_case(sys.argv[1])))
