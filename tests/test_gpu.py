import json
from dataclasses import replace

import pytest
import torch

from freetf import FreeTransformer, FreeTransformerConfig, generate
from freetf.cli import evaluation, train
from freetf.cli import generate as generate_command
from freetf.data.tokenizer import byte_tokenizer
from freetf.lightning.parallel import compile_block, wrap_blocks
from freetf.model.precision import autocast

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
CONFIG = FreeTransformerConfig(
    vocab_size=320, d_model=128, n_layers=3, n_heads=4, n_kv_heads=2, d_ff=256, free_bits=0.01
)


def batch(documents):
    tokens = torch.randint(257, (4, 256))
    inputs = {
        "tokens": tokens,
        "targets": tokens.roll(-1, 1),
        "noise": torch.rand(4, 256, 16).round() * 3 - 1,
    }
    if documents:
        inputs["documents"] = (torch.rand(4, 256) < 0.02).cumsum(1)
        inputs["mask"] = torch.arange(256) < torch.tensor([[256], [200], [17], [256]])
    return inputs


def gradients(model, inputs, precision):
    model.zero_grad()
    with autocast(model.device, precision):
        loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_bf16_gradients_match_the_cpu_and_need_no_host_sync(documents, recompute):
    model, inputs = FreeTransformer(CONFIG), batch(documents)
    loss, expected = gradients(model, inputs, "fp32")
    fast = FreeTransformer(CONFIG).to(CUDA)
    fast.load_state_dict(model.state_dict())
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


@pytest.mark.parametrize("extra", [["optimizer=adamw"], ["optimizer=muon", "trainer=fsdp"], ["trainer=ddp"]])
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
