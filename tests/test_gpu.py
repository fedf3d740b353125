import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

import freetf
from freetf import FreeTransformer, FreeTransformerConfig, FreeTransformerModule, generate
from freetf.cli import evaluation, train
from freetf.cli import generate as generate_command
from freetf.data.tokenizer import byte_tokenizer
from freetf.inference.likelihood import WindowScorer
from freetf.lightning.parallel import compile_block, wrap_blocks
from freetf.model.precision import autocast

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
CONFIG = FreeTransformerConfig(
    vocab_size=320, d_model=128, n_layers=3, n_heads=4, n_kv_heads=2, d_ff=256, free_bits=0.01
)
MODES = CONFIG.overridden({"latent_posterior": "exact"})
SHORT_RUN = """
experiment=synthetic logger=none train.steps=4 train.val_tokens=64 train.particles=0 train.sample_tokens=0
trainer.devices=1 trainer.compile=false
""".split()  # noqa: SIM905


def batch(documents, length=256):
    tokens = torch.randint(257, (4, length))
    inputs = {
        "tokens": tokens,
        "targets": tokens.roll(-1, 1),
        "noise": torch.rand(4, length, 16).round() * 3 - 1,
    }
    if documents:
        inputs["documents"] = (torch.rand(4, length) < 0.02).cumsum(1)
        inputs["mask"] = torch.arange(length) < torch.tensor([[length], [length - 56], [17], [length]])
    return inputs


def gradients(model, inputs, precision):
    model.zero_grad()
    with autocast(model.device, precision):
        loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


GRADIENT_CASES = {
    "plain": {},
    "recompute": {"recompute": True},
    "documents": {"documents": True},
    "documents, recompute": {"documents": True, "recompute": True},
    "rows too short for flex attention": {"documents": True, "length": 96},  # times 2 heads a key: over 128
    "frozen first half, recompute": {"documents": True, "recompute": True, "frozen": True},
    "modes": {"documents": True, "config": MODES},
    "modes, frozen first half, recompute": {"config": MODES, "recompute": True, "frozen": True},
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_compiled_bf16_gradients_match_the_cpu_and_need_no_host_sync(case):
    compare_gradients(**GRADIENT_CASES[case])


def compare_gradients(config=CONFIG, documents=False, length=256, recompute=False, frozen=False):
    model, fast, inputs = FreeTransformer(config), FreeTransformer(config).to(CUDA), batch(documents, length)
    if config.has_modes:
        model.modes.variance += 1
        model.modes.shares[1] = 1e-3  # or rounding could choose another code
    fast.load_state_dict(model.state_dict())
    for each in (model, fast):
        FreeTransformerModule(each, freeze_first_half=frozen)
    loss, expected = gradients(model, inputs, "fp32")
    wrap_blocks(fast, recompute=recompute, compiler=compile_block)
    inputs = {name: x.to(CUDA) for name, x in inputs.items()}
    gradients(fast, inputs, "bf16")
    torch.cuda.set_sync_debug_mode("error")
    try:
        fast_loss, found = gradients(fast, inputs, "bf16")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fast_loss.item() == pytest.approx(loss.item(), abs=0.01)
    for name, gradient in expected.items():
        assert (found[name].cpu() - gradient).norm() < 0.05 * gradient.norm(), name


def test_the_whole_model_compiles_as_one_graph():
    model = FreeTransformer(replace(CONFIG, latent_groups=4)).to(CUDA)
    inputs = {name: x.to(CUDA) for name, x in batch(False).items()}
    loss = torch.compile(model, fullgraph=True)(**inputs).loss
    loss.backward()
    assert loss.item() == pytest.approx(model(**inputs).loss.item(), abs=1e-3)


def test_decoding_by_cuda_graph_equals_the_cpu():
    model, prompts = FreeTransformer(CONFIG).double().eval(), ["a", "hello", "hello world"]
    expected = generate(model, byte_tokenizer(), prompts, max_new_tokens=20, seed=0)
    assert generate(model.to(CUDA), byte_tokenizer(), prompts, max_new_tokens=20, seed=0) == expected


@pytest.mark.parametrize(
    "extra",
    [
        ["optimizer=adamw"],
        ["optimizer=muon", "trainer=fsdp"],
        ["trainer=ddp"],
        ["trainer=fsdp", "model.latent_posterior=exact", "train.codes_first=0.1"],
    ],
)
def test_a_bf16_run_learns_resumes_and_is_scored_and_sampled(extra, tmp_path, capsys, caplog):
    caplog.set_level("INFO", "freetf")
    run = tmp_path / "run"
    settings = ["experiment=synthetic", "logger=none", "train.steps=40", "train.micro_batch_size=16"]
    settings += ["trainer.devices=1", *extra]
    assert train.run([*settings, f"run_dir={run}", "train.stop_at=20"]) == 0
    assert train.run([*settings, f"run_dir={run}"]) == 0
    assert "1 GPU, bf16" in caplog.text
    nll = json.loads((run / "summary.json").read_text())["nll"]
    assert nll < 1.5  # from ln(29) = 3.4
    evaluation.run([f"checkpoint={run}", f"output={tmp_path / 'a.json'}", "batch_size=256"])
    assert json.loads((tmp_path / "a.json").read_text())["nll"] == pytest.approx(nll, abs=0.01)
    capsys.readouterr()
    generate_command.run([str(run), "--prompt", "K>", "--max-new-tokens", "64"])
    assert len(capsys.readouterr().out.strip()) == 66


def test_a_sharded_model_validates_before_it_fits():
    data = freetf.CorpusDataModule(freetf.DataConfig(source="synthetic", seq_len=65), val_tokens=64)
    module = FreeTransformerModule(FreeTransformer(CONFIG))
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)
    trainer = L.Trainer(accelerator="cuda", devices=1, strategy=strategy, max_steps=2, barebones=True)
    trainer.validate(module, data)
    trainer.fit(module, data)
    assert not module.train_metrics["train/skipped"]


def test_scoring_does_not_use_cudnn():
    scorer = WindowScorer(FreeTransformer(CONFIG).to(CUDA).eval(), particles=2)
    inputs = {name: x for name, x in batch(False, 16).items() if name != "noise"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, autocast(CUDA):
        scorer.score(inputs, range(4))
    kernels = {event.name for event in profile.events() if "scaled_dot_product" in event.name}
    assert kernels and not any("cudnn" in name for name in kernels), kernels


@pytest.mark.parametrize(("posterior", "waits"), [("encoder", 1), ("exact", 2)])
def test_the_host_waits_for_the_gpu_only_to_read_a_steps_metrics(posterior, waits, tmp_path):
    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 2 else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            freetf.train([*SHORT_RUN, f"model.latent_posterior={posterior}"], tmp_path, callbacks=[Watch()])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    assert len(syncs) == waits, syncs


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, partial(torch.optim.LBFGS, lr=0.01, max_iter=2)])
def test_an_optimizer_of_your_own_resumes(optimizer, tmp_path):
    module = partial(FreeTransformerModule, optimizer=optimizer)
    freetf.train([*SHORT_RUN, "train.stop_at=2"], tmp_path, module=module)
    assert freetf.train(SHORT_RUN, tmp_path, module=module).step == 4


def command(*arguments, **environment):
    line = [sys.executable, "-m", "freetf", "train", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=200, env=os.environ | environment)


def test_without_a_c_compiler_a_job_names_a_cure_that_works(tiny, tmp_path):
    settings = [*tiny, f"run_dir={tmp_path / 'run'}", "trainer.accelerator=cuda", "trainer.devices=1"]
    settings += ["data.mask_documents=true", "data.seq_len=128", "model.head_dim=16", "train.batch_size=2"]
    bare = {"CC": "false", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    refusal = command(*settings, **bare).stderr
    assert "trainer.compile=false" in refusal and "Traceback" not in refusal, refusal
    cured = command(*settings, "trainer.compile=false", "train.steps=2", "train.particles=0", **bare)
    assert cured.returncode == 0, cured.stderr


class FailsOnOneRank(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == trainer.global_step == 1:
            raise ValueError("only here")


def test_one_ranks_error_ends_the_job(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    failing = "+callbacks.fails._target_=tests.test_gpu.FailsOnOneRank"
    ended = command(*SHORT_RUN, "trainer.devices=2", failing, f"run_dir={tmp_path}")
    assert ended.returncode and "only here" in ended.stderr, ended.stderr
