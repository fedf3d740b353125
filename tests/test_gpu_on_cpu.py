"""What a CPU can check of the code that only a GPU runs."""

import atexit
import os
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric.utilities.distributed import _init_dist_connection
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import freetf
from freetf.cli import generate, train
from freetf.config.schema import DeviceConfig
from freetf.data.tokenizer import byte_tokenizer
from freetf.devices import compiler_fault, count_gpus
from freetf.errors import SharedError, UserError
from freetf.inference import batches
from freetf.inference.continuations import ContinuationScorer
from freetf.lightning.callbacks import GracefulStop
from freetf.lightning.parallel import compile_block, wrap_blocks
from freetf.model import ops
from freetf.model.cost import peak_flops
from freetf.model.ops import attention
from freetf.model.precision import autocast
from freetf.runs import checkpoints
from freetf.runs.cluster import find_cluster, process_group
from freetf.weights.loading import load_for_scoring
from tests.hooks import with_backend
from tests.jobs import column, launch
from tests.tiny import gradients, plain_formulas, tiny_model

pytestmark = pytest.mark.slow


def padded_documents(length):
    tokens = torch.randint(40, (2, length))
    return {
        "tokens": tokens,
        "targets": tokens.roll(-1, 1),
        "noise": torch.rand(2, length, 6),
        "documents": (torch.rand(2, length) < 0.05).cumsum(1),
        "mask": torch.arange(length) < torch.tensor([[length], [length // 2]]),
    }


@pytest.mark.parametrize("compile_blocks", [False, True])
def test_flex_attention_gives_the_gradients_of_a_plain_mask(monkeypatch, compile_blocks):
    torch._dynamo.reset()
    model, batch = tiny_model(n_layers=2, qk_norm=True).float(), padded_documents(150)
    expected, masks = gradients(model, model(**batch).loss), []

    def block_mask(segments, causal, *_):
        masks.append(causal)
        return attention.block_mask(segments, causal)

    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses a CPU's gradients
    monkeypatch.setattr(ops, "segment_mask", block_mask)
    monkeypatch.setattr(attention, "compiled", partial(torch.compile, backend="aot_eager"))
    if compile_blocks:
        wrap_blocks(model, recompute=True, compiler=partial(compile_block, backend="aot_eager"))
    torch.testing.assert_close(gradients(model, model(**batch).loss), expected, rtol=1e-3, atol=1e-5)
    assert masks == [True, False]


def test_a_step_with_modes_reads_no_value():
    """Meta tensors have none, so anything that would stall a GPU fails here."""
    with torch.device("meta"):
        model, batch = tiny_model(latent_posterior="exact", latent_bits=2), padded_documents(9)
    out = model(**batches.openings(batch, 3))
    out.loss.backward()
    model.modes.update(out.code_sums)
    assert all(parameter.grad is not None for parameter in model.parameters())


def compile_without_inductor():
    torch.compile = with_backend("aot_eager")


def test_modes_train_with_all_of_a_gpus_settings_at_once(tiny, run, tmp_path):
    job = [key for key in tiny if not key.startswith(("model.latent_", "model.free_bits"))]
    job += ["model.latent_posterior=exact", "train.codes_first=0.5", "train.freeze_first_half=true"]
    job += ["train.steps=2", "train.particles=0"]
    layout = ["trainer=fsdp", "trainer.compile=true", "trainer.activation_checkpointing=true"]
    layout += ["trainer.precision=bf16"]
    launch([*job, *layout, f"run_dir={run}"], hooks=[compile_without_inductor]).succeeded()
    freetf.train(job, plain := tmp_path / "plain")
    for name in ("train/loss", "train/grad_norm"):
        assert column(run, name) == pytest.approx(column(plain, name), rel=0.02)


class OnGPU(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    ("length", "fault", "dense"),
    [(1, None, True), (127, None, True), (128, None, False), (128, "Triton", True)],
)
def test_where_flex_attention_cannot_compile_the_mask_is_dense(monkeypatch, length, fault, dense):
    monkeypatch.setattr(attention, "compiler_fault", lambda gpu: fault)
    monkeypatch.setattr(attention, "block_mask", lambda *_: "block mask")
    segments = torch.zeros(2, length).long().as_subclass(OnGPU)
    assert isinstance(ops.segment_mask(segments, True, 64, False), torch.Tensor) == dense


@pytest.mark.parametrize("queries", [1, 5])
def test_off_the_cpu_only_training_may_use_cudnn(monkeypatch, queries):
    allowed, original = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return original(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    q, k = torch.empty(1, 4, queries, 8, device="meta"), torch.empty(1, 2, 5, 8, device="meta")
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            ops.attend(q, k, k, None, False)
    assert allowed == [False, True]


@pytest.mark.parametrize(
    ("dtype", "masked", "key_heads"),
    [(torch.bfloat16, False, 2), (torch.bfloat16, True, 4), (torch.float32, False, 4)],
)
def test_off_the_cpu_only_flash_attention_gets_grouped_keys(monkeypatch, dtype, masked, key_heads):
    calls, original = [], F.scaled_dot_product_attention

    def spy(q, k, v, *args, **kwargs):
        calls.append((k.shape[1], v.shape[1], kwargs["enable_gqa"]))
        return original(q, k, v, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    with torch.device("meta"):
        q, k = (torch.empty(1, heads, 5, 8, dtype=dtype) for heads in (4, 2))
        ops.attend(q, k, k, torch.ones(1, 1, 5, 5, dtype=torch.bool) if masked else None, not masked)
    assert calls == [(key_heads, key_heads, key_heads < 4)]


def test_repeated_keys_give_what_the_cpus_fused_kernel_does(monkeypatch):
    model, batch = tiny_model(), padded_documents(20)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected = gradients(model, model(**batch).loss)
    monkeypatch.setattr(attention, "_fuses_groups", lambda q, mask: False)
    torch.testing.assert_close(gradients(model, model(**batch).loss), expected)


def test_a_mask_that_cannot_fit_is_refused_and_max_length_cures_it(monkeypatch):
    monkeypatch.setattr(batches, "device_memory", lambda accelerator: 3e6)
    model, pairs = tiny_model(max_seq_len=1000), [([1], [2] * 600), ([1], [2])]
    with pytest.raises(MemoryError):
        ContinuationScorer(model).bounds(pairs)
    assert max(ContinuationScorer(model, max_length=100).bounds(pairs)) < 0


def test_autocast_does_not_reach_a_norm(monkeypatch):
    """CUDA's would run it in float32, and keep activations that the memory estimate does not count."""
    seen, original = set(), F.rms_norm

    def spy(x, *arguments):
        seen.add((x.dtype, torch.is_autocast_enabled("cpu")))
        return original(x, *arguments)

    monkeypatch.setattr(F, "rms_norm", spy)
    plain_formulas(monkeypatch)  # as on a GPU
    model = tiny_model(qk_norm=True, latent_prior="learned").float()
    with autocast(model.device, "bf16"):
        model(**padded_documents(8))
    assert seen == {(torch.bfloat16, False)}


def test_scoring_in_bf16_leaves_a_custom_classs_own_tensors_alone(tmp_path):
    class Routed(freetf.FreeTransformer):
        def __init__(self, config):
            super().__init__(config)
            self.router = torch.nn.Parameter(torch.ones(3))

    freetf.save(Routed(tiny_model(vocab_size=257).config), byte_tokenizer(), tmp_path / "model")
    model, _ = load_for_scoring(tmp_path / "model", Routed, torch.device("cpu"), "bf16")
    assert (model.router.dtype, model.head.weight.dtype) == (torch.float32, torch.bfloat16)
    with autocast(model.device, "bf16"):
        assert model(**padded_documents(8)).loss.isfinite()


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
    ],
)
def test_a_gpu_is_known_by_whole_words(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda")) == (teraflops and teraflops * 1e12)


@pytest.fixture
def old_driver(monkeypatch):
    """torch as it is under Lightning: it counts a GPU and calls it available, and then cannot start CUDA."""

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(os.environ["CUDA_VISIBLE_DEVICES"]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch.cuda.device_count() > 0)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "_lazy_init", start)
    monkeypatch.setattr("freetf.process.keep_freed_memory", lambda: None)


@pytest.mark.parametrize("accelerator", ["auto", "cpu"])
def test_with_too_old_a_driver_commands_use_the_cpu(old_driver, accelerator, tmp_path, caplog):
    settings = ["experiment=synthetic", "logger=none", "train.steps=1", "train.val_tokens=64"]
    settings += ["train.particles=0", f"trainer.accelerator={accelerator}", f"run_dir={tmp_path / 'run'}"]
    sample = [str(tmp_path / "run"), "--prompt=K>", "--max-new-tokens=2", f"--device={accelerator}"]
    for command, arguments in [(train, [*settings, "dry_run=true"]), (train, settings), (generate, sample)]:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        assert command.run(arguments) == 0
    assert caplog.text.count("driver on your system is too old") == (accelerator == "auto")


def test_a_job_that_asks_for_a_gpu_learns_why_it_gets_none(old_driver, monkeypatch, tmp_path):
    with pytest.raises(UserError, match=r"too old \(found version 12020\)\): install a build of torch"):
        freetf.train("experiment=synthetic trainer.accelerator=cuda", tmp_path / "run")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(UserError, match=r"compute capability 7\.0, and this build starts at 7\.5"):
        count_gpus("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    assert (count_gpus("cuda"), count_gpus("cpu")) == (1, 0)


def test_a_job_that_cannot_compile_stops_at_once_and_names_the_cure(job, run, monkeypatch, request):
    compiler_fault.cache_clear()
    request.addfinalizer(compiler_fault.cache_clear)
    monkeypatch.setitem(sys.modules, "triton.compiler.compiler", None)
    assert compiler_fault(True).startswith("Triton, a C compiler and Python's headers (ModuleNotFoundError")
    # Not by monkeypatch, whose undo would delete the setting.
    no_compiler = torch._inductor.config.patch({"cpp.cxx": (str(run / "g++"),)})
    with (
        no_compiler,
        pytest.raises(UserError, match=r"needs a C\+\+ compiler .* or set trainer.compile=false"),
    ):
        freetf.train([*job, "trainer.compile=true"], run)
    assert not run.exists()


@pytest.mark.parametrize(("error", "hooks"), [(None, 1), (SharedError, 1), (UserError, 0), (ValueError, 0)])
def test_a_rank_that_fails_alone_does_not_wait_for_nccl_at_its_exit(monkeypatch, error, hooks):
    registered, cluster = [], find_cluster(DeviceConfig(accelerator="cpu"))

    def unregister(function):
        registered[:] = [other for other in registered if other != function]

    monkeypatch.setattr(atexit, "register", registered.append)
    monkeypatch.setattr(atexit, "unregister", unregister)
    monkeypatch.setattr(os, "environ", os.environ | {"MASTER_PORT": "1"})
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    with suppress(UserError, ValueError), process_group(cluster):
        _init_dist_connection(cluster.environment, "nccl")
        if error:
            raise error("here")
    assert len(registered) == hooks


def test_the_vote_on_stopping_reads_nothing_from_the_device():
    stop, module = GracefulStop(stop_at=1), SimpleNamespace(device=torch.device("meta"))
    trainer = SimpleNamespace(world_size=1, global_step=1, max_steps=2, val_check_batch=1)
    with stop.listening():
        stop.on_train_start(trainer, module)
        stop.on_train_batch_end(trainer, module)
    assert trainer.should_stop


class WithHistory(torch.optim.Adam):
    """Keeps a list of tensors in its state, as L-BFGS does."""

    def step(self, closure):
        super().step(closure)
        for parameter, state in self.state.items():
            state["history"] = [parameter.detach().clone()]


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizers_state_is_restored_to_the_devices_that_torch_chooses(job, run, fused, monkeypatch):
    """The meta device stands in for a GPU."""
    kept = SimpleNamespace()

    class Keep(L.Callback):
        def on_train_end(self, trainer, module):
            kept.module, kept.state = module, trainer.optimizers[0].state_dict()

    module = partial(freetf.FreeTransformerModule, optimizer=partial(WithHistory, fused=fused))
    freetf.train([*job, "train.stop_at=1"], run, module=module, callbacks=[Keep()])
    ours, torchs = (WithHistory(kept.module.to("meta").parameters()) for _ in range(2))
    torchs.load_state_dict(kept.state)
    trainer = SimpleNamespace(
        lightning_module=kept.module, optimizers=[ours], callbacks=[], lr_scheduler_configs=[]
    )
    monkeypatch.setattr(checkpoints, "fill_tensors", lambda *_: None)  # meta tensors hold no values
    checkpoints.restore(next(run.glob("checkpoints/step_*")), trainer)

    def devices(optimizer):
        state = optimizer.state_dict()["state"][0]
        return [x.device.type for x in (state["step"], state["exp_avg"], *state["history"])]

    assert devices(ours) == devices(torchs) == ["meta" if fused else "cpu", "meta", "meta"]
