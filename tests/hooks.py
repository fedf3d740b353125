"""Spies and faults to plant in a job. Each acts at a given step, so no test depends on timing."""

import os
import resource
import signal
import subprocess
import time
from datetime import timedelta
from functools import partial, wraps

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy

from freetf.lightning import parallel
from freetf.lightning.module import FreeTransformerModule
from freetf.lightning.parallel import gather
from freetf.model.transformer import FreeTransformer
from freetf.runs import export, precision
from freetf.runs import folder as run_folder
from freetf.weights import tensors as tensor_file


def hook(function):
    """`function(...)` gives a callable that can be sent to a job, and runs the body there."""

    @wraps(function)
    def bind(*args, **kwargs):
        return partial(_call, function.__name__, *args, **kwargs)

    return bind


def _call(name, *args, **kwargs):
    globals()[name].__wrapped__(*args, **kwargs)


def _rank():
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


def _before(owner, name, action):
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def _in_step(step, action, ranks=None):
    """Once, between the step's first forward pass and its backward pass."""
    pending = [action] if ranks is None or _rank() in ranks else []

    def check(module, loss):
        if module.global_step + 1 == step and pending:
            pending.pop()()

    _before(FreeTransformerModule, "manual_backward", check)


def with_backend(backend, compile=torch.compile):
    """A stand-in for torch.compile that always uses this backend."""
    return lambda function, **options: compile(function, **options | {"backend": backend})


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


@hook
def record_batches(folder):
    def save(module, batch, optimizer):
        folder.mkdir(exist_ok=True)
        tensors = {name: x for name, x in batch.items() if torch.is_tensor(x)}
        torch.save(tensors, folder / f"{module.global_step + 1}-{_rank()}.pt")

    _before(FreeTransformerModule, "_compute_gradient", save)


def recorded_rows(folder, step, name):
    """Each rank's rows of the tensor `name` in a step."""
    paths = sorted(folder.glob(f"{step}-*.pt"))
    return [torch.load(path)[name] for path in paths]


@hook
def record_gradients(path):
    def save(module, optimizer):
        whole = {name: gather(p.grad) for name, p in module.model.named_parameters()}
        if _rank() == 0:
            torch.save(whole, path)

    _before(FreeTransformerModule, "on_before_optimizer_step", save)


@hook
def record_reductions(path, step):
    """The names of the collective calls in each of a step's backward passes."""
    original, passes = FreeTransformerModule.manual_backward, []

    def backward(module, loss):
        if module.global_step + 1 != step:
            return original(module, loss)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            original(module, loss)
        passes.append(
            [e.name for e in profile.events() if e.name.startswith("c10d::") and "reduce" in e.name]
        )
        if _rank() == 0:
            torch.save(passes, path)

    FreeTransformerModule.manual_backward = backward


@hook
def send_signal(number, step, ranks=None):
    """To the rank's process group, which holds its loader workers and any ranks that it started."""
    # From another process, as a scheduler's is: loader workers obey their own parent.
    command = ["sh", "-c", f"kill -{int(number)} 0"]
    _in_step(step, lambda: subprocess.run(command, check=False), ranks)


@hook
def signal_while_ranks_start(number):
    _before(dist, "init_process_group", lambda *args, **kwargs: os.killpg(0, number))


@hook
def pretend_to_have_bf16():
    precision.cpu_has_bf16 = lambda: True


@hook
def pause(step, reached, release):
    def wait():
        reached.touch()
        wait_for(release)

    _in_step(step, wait)


@hook
def start_late(rank, seconds):
    if _rank() == rank:
        time.sleep(seconds)


@hook
def poison(steps, rank=0, part="loss"):
    """Makes the loss, or only its gradient, NaN on one rank."""
    forward, current = FreeTransformer.forward, [0]

    def note(module, batch, index):
        current[0] = module.global_step + 1

    def poisoned(*args, **kwargs):
        out = forward(*args, **kwargs)
        if torch.is_grad_enabled() and current[0] in steps and _rank() == rank:
            if part == "loss":
                out.loss = out.loss * torch.nan
            else:
                out.loss.register_hook(lambda gradient: gradient * torch.nan)
        return out

    _before(FreeTransformerModule, "training_step", note)
    FreeTransformer.forward = poisoned


@hook
def cramp(rank):
    """That rank runs out of memory in the forward pass with three rows, and in the backward pass with two."""
    forward = FreeTransformer.forward

    def exhaust(*_):
        raise torch.OutOfMemoryError("out of memory")

    def cramped(*args, **kwargs):
        out = forward(*args, **kwargs)
        if torch.is_grad_enabled() and _rank() == rank and (rows := len(out.codes)) > 1:
            out.loss.register_hook(exhaust) if rows == 2 else exhaust()
        return out

    FreeTransformer.forward = cramped


@hook
def die_while_saving(step):
    """After one file of tensors, and before the other."""

    def check(path, *args, **kwargs):
        if f"step_{step:06d}" in str(path) and list(path.parent.parent.glob("*/shard-*")):
            os.kill(os.getpid(), signal.SIGKILL)

    _before(tensor_file, "write", check)


@hook
def forbid_the_move_to_the_host():
    del Strategy.teardown


@hook
def record_group_timeouts(path, minutes):
    """Those of the groups that FSDP uses, if ours were so long. gloo's default is the same as ours."""

    def save(owner, model, mesh, bf16):
        backends = [group._get_backend(torch.device("cpu")) for group in mesh.get_all_groups()]
        if _rank() == 0:
            path.write_text(" ".join(str(backend.options._timeout) for backend in backends))

    parallel.TIMEOUT = timedelta(minutes=minutes)
    _before(parallel, "shard", save)


@hook
def limit_file_size(step, size, ranks=None, saved=None):
    """As good as a full disk, and it binds root too. The checkpoint `saved` may still be in the writing."""

    def limit():
        if saved:
            wait_for(saved)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    _in_step(step, limit, ranks)


@hook
def block_path(step, path):
    """Puts a folder where a file belongs."""

    def block():
        path.unlink()
        path.mkdir()

    _in_step(step, block, [0])


@hook
def no_wait_for_nfs():
    run_folder.VISIBLE_WITHIN = 0


@hook
def fail_export():
    def refuse(folder, *args):
        folder.write_text("in the way")

    _before(export, "write_model", refuse)


@hook
def compile_without_inductor(path):
    """Traces and runs the graphs, and writes their code to `path`. Inductor would take minutes."""

    def backend(graph, inputs):
        with path.open("a") as file:
            file.write(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compile = with_backend(backend)
