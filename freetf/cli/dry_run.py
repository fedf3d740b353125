"""`freetf train dry_run=true`: what a run would cost."""

import torch

from freetf.cli.output import print_table
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.tokenizer import byte_tokenizer, load_tokenizer
from freetf.model.cost import count_parameters, flops_per_token
from freetf.runs.estimate import estimate_host_memory, estimate_memory
from freetf.runs.spec import make_spec
from freetf.settings import RunConfig


def print_estimate(settings: RunConfig) -> None:
    """Allocates no model, reads no corpus, and needs none of the devices that it plans for."""
    spec, trainer, data = make_spec(settings), settings.trainer, settings.data
    if spec.tokenizer is None:
        spec.fit_vocabulary(_vocabulary(data), None)
    gpus = torch.cuda.device_count()
    devices = trainer.devices if isinstance(trainer.devices, int) else gpus or 1
    nodes = trainer.num_nodes or 1
    gpu = trainer.accelerator == "cuda" or (trainer.accelerator == "auto" and gpus > 0)
    memory = estimate_memory(spec.model, settings, devices, nodes, gpu)
    host = estimate_host_memory(spec.model, settings, devices, nodes, gpu)
    flops = flops_per_token(spec.model, data.seq_len)
    tokens = settings.train.steps * settings.train.batch_size * data.seq_len
    rows = [
        ["parameters", f"{count_parameters(spec.model):,}"],
        ["FLOPs per token", f"{flops:,}"],
        ["tokens", f"{tokens:,}"],
        ["FLOPs in all", f"{flops * tokens:.3g}"],
        *_sizes("estimated memory per device", memory),
        *_sizes("estimated host memory per node", host),
    ]
    where = f"{nodes} x {devices} " + (
        "GPUs" if gpu else "CPU processes (trainer.accelerator=cuda plans for GPUs)"
    )
    print_table(f"A dry run for {where}", ["", ""], rows)


def _sizes(title: str, parts: dict[str, float]) -> list[list[str]]:
    rows = {title: sum(parts.values())} | {f"  {kind}": size for kind, size in parts.items()}
    return [[name, f"{size / 1e9:.2f} GB"] for name, size in rows.items()]


def _vocabulary(data: DataConfig) -> int:
    if data.source == "synthetic":
        return prepare(data).tokenizer.get_vocab_size()
    if data.tokenizer == "bpe":
        return data.vocab_size
    return (
        byte_tokenizer() if data.tokenizer == "bytes" else load_tokenizer(data.tokenizer)
    ).get_vocab_size()
