"""`freetf train dry_run=true`: what a run would cost."""

import logging

from freetf.cli.output import print_table
from freetf.config.schema import RunConfig
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.corpus import prepare
from freetf.data.tokenizer import byte_tokenizer, load_tokenizer
from freetf.devices import count_gpus, device_memory
from freetf.model.cost import count_parameters, flops_per_token
from freetf.runs.capacity import Capacity
from freetf.runs.memory import estimate_host_memory
from freetf.runs.spec import RunSpec, make_spec

log = logging.getLogger(__name__)

ABSENT_GPU = 80e9  # bytes, for micro_batch_size=auto on a machine without one
ANY_DEVICE = 4e12  # bytes; a run that needs more is refused here too


def print_estimate(settings: RunConfig) -> None:
    """Prints a run's size and memory. It needs none of the devices, and reads data only to count epochs."""
    spec, trainer, data = make_spec(settings), settings.trainer, settings.data
    if spec.tokenizer is None:
        spec = spec.with_vocabulary(_vocabulary_size(data), None)
    gpus = 0 if trainer.accelerator == "cpu" else count_gpus()
    devices = trainer.devices if isinstance(trainer.devices, int) else gpus or 1
    nodes = trainer.num_nodes or 1
    gpu = trainer.accelerator == "cuda" or (trainer.accelerator == "auto" and gpus > 0)
    room = (device_memory("cuda") if gpus else ABSENT_GPU) if gpu else device_memory("cpu") / devices
    plan = Capacity(spec.model, settings, devices, nodes, gpu, room)
    if plan.needed(1) > ANY_DEVICE:
        plan.checked_rows()
    memory = plan.estimate(micro_batch := plan.rows())
    spec, condition = _with_steps(spec)
    steps = spec.settings.train.steps
    host = estimate_host_memory(spec.model, settings, devices, nodes, gpu)
    flops = flops_per_token(spec.model, data.seq_len)
    tokens = steps * settings.train.batch_size * data.seq_len
    rows = [
        ["parameters", f"{count_parameters(spec.model):,}"],
        ["FLOPs per token", f"{flops:,}"],
        [f"steps{condition}", f"{steps:,}"],
        ["tokens", f"{tokens:,}"],
        ["FLOPs in all", f"{flops * tokens:.3g}"],
        ["sequences in a pass", f"{micro_batch:,}"],
        *_sizes("estimated memory per device", memory),
        *_sizes("estimated host memory per node", host),
    ]
    where = f"{nodes} x {devices} " + (
        "GPUs" if gpu else "CPU processes (trainer.accelerator=cuda estimates for GPUs)"
    )
    print_table(f"A dry run for {where}", ["", ""], rows)


def _sizes(title: str, parts: dict[str, float]) -> list[list[str]]:
    rows = {title: sum(parts.values())} | {f"  {kind}": size for kind, size in parts.items()}
    return [[name, f"{size / 1e9:.2f} GB"] for name, size in rows.items()]


def _with_steps(spec: RunSpec) -> tuple[RunSpec, str]:
    """The spec with its steps, and a label's suffix that says how the data could change them."""
    data, epochs = spec.settings.data, spec.settings.train.epochs
    sources: list[SourceConfig] = [*data.sources.values()] or [data]
    budgets = [source.max_tokens for source in sources if source.max_tokens and not source.pairs]
    if epochs and len(budgets) < len(sources):
        log.info("Preparing the data, on whose size train.epochs depends.")
        return spec.settled(spec.prepare_data()), ""
    cut = ", or fewer on little data" if spec.settings.train.max_epochs else ""
    return spec.with_steps(sum(budgets) // data.seq_len), ", if the data fills max_tokens" if epochs else cut


def _vocabulary_size(data: DataConfig) -> int:
    if data.source == "synthetic":
        return prepare(data).tokenizer.get_vocab_size()
    if data.tokenizer == "bpe":
        return data.vocab_size
    tokenizer = byte_tokenizer() if data.tokenizer == "bytes" else load_tokenizer(data.tokenizer)
    return tokenizer.get_vocab_size()
