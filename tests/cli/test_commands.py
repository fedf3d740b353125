"""train, prepare, eval and generate, as a user meets them."""

import json
import math
import shlex
import shutil
import sys

import pytest
import torch

from freetf import FreeTransformerConfig, load
from freetf.cli.main import main
from freetf.config.compose import CONF
from freetf.inference.likelihood import HEADLINE
from freetf.model.cost import count_parameters
from freetf.runs.settings import Command, as_settings
from freetf.runs.spec import make_spec

pytestmark = pytest.mark.slow

TEXT = "".join(f"Line {i} says that {i} times two is {2 * i}.\n" for i in range(400))


def call(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["freetf", *map(str, arguments)])
        main()
    return ending.value.code


def settings(folder):
    return [
        *("model=free_tiny", "data=files", f"data.path={folder}/té xt (1).txt", "data.vocab_size=300"),
        *(
            "data.seq_len=32",
            "train.steps=4",
            "train.batch_size=4",
            "train.val_every=2",
            "train.val_tokens=200",
        ),
        *("train.checkpoint_every=2", "logger=none", "trainer.accelerator=cpu"),
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "té xt (1).txt").write_text(TEXT)
    assert call("train", *settings(folder), f"run_dir={folder}/it's a=b,c") == 0
    return folder / "it's a=b,c"


def evaluate(path, *arguments):
    assert call("eval", f"output={path}", "trainer.accelerator=cpu", *arguments) == 0
    return json.loads(path.read_text())


def test_a_run_folder_holds_what_the_manual_says(run):
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [r["step"] for r in records] == [1, 2, 3, 4] and [
        r["step"] for r in records if "val/nll" in r
    ] == [2, 4]
    assert {"train/loss", "train/lr", "train/grad_norm", "val/live_bits", "val/kl_per_bit/15"} < records[
        -1
    ].keys()
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["step"], summary["tokens"]) == (4, 4 * 4 * 32)
    assert all(summary[name] == records[-1][f"val/{name}"] for name in HEADLINE)
    assert records[0]["train/ce"] == pytest.approx(math.log(300), abs=0.4)
    last = load(run / "checkpoints/step_000004")[0].state_dict()
    for name in (run, run / "model"):
        torch.testing.assert_close(load(name)[0].state_dict(), last, atol=0, rtol=0)


def test_the_commands_that_a_run_suggests_work(run, capsys):
    assert call("train", *settings(run.parent), f"run_dir={run}") == 0
    printed = capsys.readouterr().out
    assert "latent_gain" in printed and "Sample:" in printed
    for line in printed.split("Next:\n")[1].splitlines()[:2]:
        assert call(*shlex.split(line)[1:]) == 0


def test_eval_repeats_the_runs_figures_from_any_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary, found = (
        json.loads((run / "summary.json").read_text()),
        evaluate(tmp_path / "a.json", f"checkpoint={run}"),
    )
    for name in (*HEADLINE, "scored_tokens", "step"):
        assert found[name] == pytest.approx(summary[name], abs=1e-5)


def test_eval_reports_the_particle_filters_bound(run, tmp_path, capsys):
    found = evaluate(tmp_path / "a.json", f"checkpoint={run}", "particles=8")
    assert "pf_bits_per_byte" in capsys.readouterr().out
    assert found["pf_nll"] < found["nll"] and found["stderr"]["pf_nll"] > 0
    assert found["pf_bits_per_byte"] / found["pf_nll"] == pytest.approx(found["bits_per_byte"] / found["nll"])


def test_eval_holds_out_what_training_did_however_the_data_is_named(run, tmp_path, capsys):
    own = settings(run.parent)
    assert call("train", *own, "data.val_fraction=0.01", f"run_dir={tmp_path}/run") == 0
    named = f"checkpoint={tmp_path}/run", *own[1:3], "split=val"
    assert evaluate(tmp_path / "a.json", *named)["scored_bytes"] == pytest.approx(len(TEXT) / 100, abs=2)
    assert call("eval", *named, "data.val_fraction=0.5", "trainer.accelerator=cpu") == 1
    assert "was trained on all that would be held out" in capsys.readouterr().err


def test_eval_of_every_checkpoint_passes_over_a_damaged_one(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    next(copy.glob("checkpoints/step_000002/weights/*")).write_bytes(b"")
    found = evaluate(tmp_path / "a.json", f"checkpoint={copy}", "all_checkpoints=true")["checkpoints"]
    assert [figures["step"] for figures in found] == [4] and "step_000002" in capsys.readouterr().err


def test_eval_scores_all_of_another_file_once_with_a_sliding_window(run, tmp_path):
    (tmp_path / "other.txt").write_text(TEXT[:900])
    common = f"checkpoint={run}", "data=files", f"data.path={tmp_path}/other.txt", "samples=4"
    plain, sliding = (
        evaluate(tmp_path / "a.json", *common),
        evaluate(tmp_path / "a.json", *common, "stride=16"),
    )
    assert plain["scored_bytes"] == sliding["scored_bytes"] == 900 and plain["split"] == "all"
    assert sliding["kl_bits"] > 1.7 * plain["kl_bits"]  # the overlap pays its KL too
    assert plain["iw_nll"] < plain["nll"] and plain["stderr"]["iw_nll"] > 0


def test_eval_scores_every_checkpoint_and_logs_to_the_runs_dashboard(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert call("train", *settings(run.parent), "logger=tensorboard", f"run_dir={tmp_path}/run") == 0
    found = evaluate(tmp_path / "a.json", f"checkpoint={tmp_path}/run", "all_checkpoints=true")["checkpoints"]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [e.step for e in events.Scalars("eval/nll")] == [figures["step"] for figures in found] == [2, 4]
    assert [e.value for e in events.Scalars("eval/nll")] == pytest.approx(
        [e.value for e in events.Scalars("val/nll")]
    )


def test_eval_runs_tasks_and_logs_them(run, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from tests.inference.test_tasks import ROWS, TASKS, write_task

    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    write_task(tmp_path, "choose", **TASKS["choose"])
    assert call("train", *settings(run.parent), "logger=tensorboard", f"run_dir={tmp_path}/run") == 0
    keys = "tasks=[choose]", f"task_dir={tmp_path}", "limit=5", "num_fewshot=1", "all_checkpoints=true"
    found = evaluate(tmp_path / "a.json", f"checkpoint={tmp_path}/run", *keys)
    assert "nll" not in found and found["tasks"]["choose"]["samples"] == 5
    assert "acc_stderr" in capsys.readouterr().out
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("eval/tasks/choose/acc")
    assert [e.step for e in events] == [2, 4]
    assert events[-1].value == pytest.approx(found["tasks"]["choose"]["acc"])


def test_a_masked_mixture_is_validated_and_evaluated_by_source(run, tmp_path):
    (tmp_path / "é, (2).txt").write_text(TEXT.upper())
    others = [key for key in settings(run.parent) if not key.startswith(("data=", "data.path"))]
    sources = (
        f"+data.sources.a.path={run.parent}/té xt (1).txt",
        f"+data.sources.b.path={tmp_path}/é, (2).txt",
    )
    mixture = "data=mixture", *sources, "+data.sources.b.weight=3", "data.mask_documents=true"
    assert call("train", *others, *mixture, f"run_dir={tmp_path}/run") == 0
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    a, b = (last[f"val/sources/{name}/nll"] for name in "ab")
    assert a != b and last["val/nll"] == pytest.approx(a / 4 + 3 * b / 4)
    found = evaluate(tmp_path / "a.json", f"checkpoint={tmp_path}/run")["sources"]
    assert [found[name]["nll"] for name in "ab"] == pytest.approx([a, b], abs=1e-5)


def test_training_starts_from_a_pretrained_decoder(run, tmp_path):
    from tests.weights.test_pretrained import write

    original = write(tmp_path / "llama")
    own = [key for key in settings(run.parent) if not key.startswith(("model=", "data.vocab_size"))]
    start = "experiment=finetune", f"init_from={tmp_path}/llama", "data.eos_token=#", "train.stop_at=2"
    assert call("train", *own, *start, f"run_dir={tmp_path}/run") == 0
    assert call("train", *own, *start[:-1], f"run_dir={tmp_path}/run") == 0
    model, _ = load(tmp_path / "run")
    assert model.config.eos_id == ord("#") and model.table.gate.abs().min() > 0
    first, _, last = (layer.mlp.down_proj.weight for layer in original.model.layers)
    assert torch.equal(model.blocks[0].feed_forward.down.weight, first)
    assert 0 < (model.blocks[2].feed_forward.down.weight - last).abs().max() < 1e-3


def test_generate_streams_replays_and_says_when_the_context_is_full(run, tmp_path, capsys):
    def generate(*flags):
        assert (
            call("generate", run, "--prompt", "def f(a='${x}', #", "--ignore-eos", "--device=cpu", *flags)
            == 0
        )
        return capsys.readouterr()

    first = generate("--seed", 0, "--save-latents", tmp_path / "z.json")
    assert first.out.startswith("def f(a='${x}', #") and "context of 32 tokens is full" in first.err
    replayed = json.loads(
        generate("--seed=0", "--latent-seed=9", "--latents", tmp_path / "z.json", "--json").out
    )
    assert replayed["prompt"] + replayed["text"] + "\n" == first.out
    a, b = map(
        json.loads, generate("--num-samples=2", "--share-latents", "--pin", "0=1", "--json").out.splitlines()
    )
    assert a["codes"] == b["codes"] and all(code % 2 for code in a["codes"]) and a["tokens"] != b["tokens"]


def test_prepare_leaves_train_nothing_to_do(run, tmp_path, capsys):
    arguments = *settings(run.parent), f"data.cache_dir={tmp_path}/cache"
    assert call("prepare", *arguments) == 0 and "300 tokens" in capsys.readouterr().out
    before = {
        path: path.stat().st_mtime_ns
        for path in (tmp_path / "cache/v2/shards").rglob("*.*")
        if path.suffix != ".lock"
    }
    assert call("train", *arguments, f"run_dir={tmp_path}/run") == 0
    assert before and before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train model.d_modle=64", "did you mean model.d_model"),
        ("train +train.step=4", "unknown key train.step"),
        ("train model=free_huge", "free_tiny"),
        (
            "train model.d_model=250 train.steps=0",
            "train.steps must be positive, not 0; impossible model: d_model",
        ),
        ("train train.steps=many", "train.steps"),
        ("train model.max_seq_len=8", "data.seq_len"),
        ("train model.rope_scaling={rope_type:linear,factor:0}", "positive factor"),
        ("train seed=1,2", "--multirun"),
        ("train --steps 4", "key=value"),
        ("train data=files", "data.path"),
        ("train data=files data.path=none.txt", "none.txt"),
        ("train init_from=runs/none data=stdlib", "does not exist"),
        ("train experiment=finetune", "no data to tune"),
        ("train trainer.num_nodes=2", "torchrun"),
        ("eval", "checkpoint="),
        ("eval checkpoint=runs/none", "does not exist"),
        ("eval checkpoint=. ", "not a run folder"),
        ("eval checkpoint=RUN output=notes.txt", "would be lost"),
        ("eval checkpoint=RUN data.seq_len=64", "exceeds"),
        ("eval checkpoint=RUN samples=0", "samples must be positive"),
        ("generate runs/none", "does not exist"),
        ("generate RUN --top-p 2", "top-p"),
        ("generate RUN --pin 3", "BIT=0"),
        ("generate RUN --latents notes.txt", "notes.txt"),
        ("generate RUN --save-latents notes.txt", "would be lost"),
        ("generate RUN --prompt " + "~" * 40, "shorten"),
        ("fit", "no command"),
    ],
)
def test_bad_input_gets_one_short_error_and_changes_nothing(
    arguments, words, run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert call(*(word.replace("RUN", str(run)) for word in arguments.split())) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ") and words in error and len(error) < 400
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize(
    "command", ["train", "prepare", "eval", "generate", "report", "compare", "study", "reproduce"]
)
def test_every_command_has_help_and_a_script(command, capsys):
    assert call(command, "--help") == 0 and f"usage: freetf {command}" in capsys.readouterr().out
    assert f'main("{command}")' in (CONF.parent / "scripts" / f"{command}.py").read_text()


@pytest.mark.parametrize(
    "path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_config_builds(path):
    needs = {"files": ["data.path=a"], "hf": ["data.path=a"], "mixture": ["+data.sources.a={path:a}"]}
    needs |= {name: ["data=stdlib"] for name in ("finetune", "chat_lora", "modes")}
    command = Command([f"{path.parent.name}={path.stem}", *needs.get(path.stem, [])])
    config = command.settings()
    assert command.presets[path.parent.name] == path.stem
    assert config.init_from or count_parameters(make_spec(config).model) > 0


@pytest.mark.parametrize(("preset", "size", "bits"), [("free_small", 1.25e6, 8), ("free_medium", 124e6, 16)])
def test_presets_have_about_their_size(preset, size, bits):
    config = FreeTransformerConfig(**as_settings([f"model={preset}"]).model)
    assert count_parameters(config) == pytest.approx(size, rel=0.1) and config.latent_bits == bits


@pytest.mark.parametrize(
    ("preset", "decoder"), [("free_1_5b", "1,543,714,304"), ("free_8b", "8,030,261,248")]
)
def test_a_dry_run_counts_the_published_decoders_parameters(preset, decoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert call("train", f"experiment={preset}", "model.latent_bits=0", "dry_run=true") == 0
    output = capsys.readouterr().out
    assert decoder in output and "host memory per node" in output and not list(tmp_path.iterdir())
