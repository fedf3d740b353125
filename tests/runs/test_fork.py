"""resume= and fork=, which start from a run's stored settings."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import freetf
from freetf.cli import evaluation
from freetf.errors import UserError
from freetf.runs.folder import RunFolder
from tests.jobs import (
    assert_agrees,
    assert_identical,
    assert_same_weights,
    column,
    contents,
    history,
    launch,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow

QUICK = ["train.particles=0", "train.sample_tokens=0"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Rows(Callback):
    """Each sample's index, which decides its noise, and its tokens."""

    def __init__(self):
        self.indices, self.tokens = [], []

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.indices += batch["sample_index"]
        self.tokens += map(tuple, batch["tokens"].tolist())


def rows_of(settings, run, rows=None):
    freetf.train([*settings, *QUICK], run, callbacks=[rows := rows or Rows()])
    return rows


@pytest.fixture
def parent(unbroken, tmp_path):
    """A finished run of 20 steps, with checkpoints at 10 and 20."""
    return shutil.copytree(unbroken().run, tmp_path / "parent")


@pytest.fixture
def middle(parent):
    return f"fork={parent}/checkpoints/step_000010"


def test_resume_needs_no_other_argument(job, run, unbroken, tmp_path, monkeypatch):
    train(*job, "train.stop_at=5")
    monkeypatch.chdir(tmp_path)
    train("resume=run", "train.stop_at=7", "train.keep_checkpoints=5")
    assert saved_steps(run) == [5, 7]
    with pytest.raises(UserError, match=r"optimizer\.lr"):
        train("resume=run", "optimizer.lr=1")
    train("resume=run")
    assert_identical(run, unbroken().run)


def test_a_fork_with_nothing_changed_is_its_parent_and_outlives_it(middle, parent, run, unbroken):
    before = contents(parent)
    train(middle, f"run_dir={run}", "train.stop_at=13", "train.keep_checkpoints=1")
    assert contents(parent) == before
    theirs, ours = RunFolder(parent).record(), RunFolder(run).record()
    assert ours["id"] != theirs["id"] and ours["parent"] == {
        "run": str(parent),
        "id": theirs["id"],
        "step": 10,
        "held_out": True,
    }

    shutil.rmtree(parent)
    train(middle, f"run_dir={run}", "train.stop_at=16")
    train(f"resume={run}")
    assert history(run) == history(unbroken().run)[10:]
    assert_same_weights(run, unbroken().run)
    assert RunFolder(run).record() == ours


def test_a_fork_that_fails_before_its_first_save_no_longer_needs_its_parent(middle, parent, run):
    class Crash(Callback):
        def on_train_batch_end(self, *_):
            raise RuntimeError("the power is out")

    with pytest.raises(RuntimeError):
        freetf.train([middle], run, callbacks=[Crash()])
    assert (run / "error.txt").read_text() == "RuntimeError: the power is out\n"
    shutil.rmtree(parent)
    freetf.train([middle, "train.stop_at=11"], run)
    assert column(run, "step") == [11] and not (run / "error.txt").exists()


def test_other_batch_sizes_neither_repeat_nor_skip_a_sample(tiny, middle, run, tmp_path):
    straight = rows_of(
        [*tiny, "train.steps=2", "train.batch_size=40", "train.micro_batch_size=40"], tmp_path / "a"
    )
    rows = rows_of([middle, "train.batch_size=4", "train.stop_at=11"], run)
    rows_of([f"resume={run}", "train.stop_at=12"], run, rows)
    rows_of([f"fork={run}", "train.batch_size=5", "train.epochs=1.95"], tmp_path / "b", rows)
    assert rows.indices == list(range(60, 78)) and rows.tokens == straight.tokens[60:78]
    assert column(tmp_path / "b", "tokens") == [73 * 16, 78 * 16]


def test_in_a_second_data_phase_each_source_goes_on_where_it_stood(tiny, text_file, run, tmp_path):
    (tmp_path / "upper.txt").write_text(text_file.read_text().upper())
    first = [
        *tiny,
        "data.max_tokens=null",
        "data.val_fraction=0.1",
        "data.tokenizer=bpe",
        "data.vocab_size=260",
    ]
    straight = rows_of([*first, "train.steps=8", "train.checkpoint_every=3"], tmp_path / "one")
    sources = [
        f"+data.sources.a={{path:{tmp_path}/upper.txt,weight:2}}",
        f"+data.sources.b={{path:{text_file},val_fraction:0.1}}",
    ]
    phase = [f"fork={tmp_path}/one/checkpoints/step_000003", "data=mixture", *sources, "train.steps=9"]
    rows = rows_of([*phase, "train.stop_at=5"], run)
    rows_of(phase, run, rows)
    rows_of([f"fork={run}", "data.sources.a.weight=1", "train.steps=11"], tmp_path / "three", rows)
    for stop in (12, 13):
        rows_of(
            [f"fork={tmp_path}/three", "~data.sources.a", "train.steps=13", f"train.stop_at={stop}"],
            tmp_path / "four",
            rows,
        )

    assert [row for row in rows.tokens if row in straight.tokens] == straight.tokens[18 : 18 + 12 + 6 + 12]
    assert max(Counter(rows.tokens).values()) == 1
    assert freetf.load(run)[1].to_str() == freetf.load(tmp_path / "one")[1].to_str()


@pytest.mark.parametrize("compared", [True, False])
def test_a_forks_text_is_held_out_only_if_it_was_compared_with_its_parents(
    tiny, text_file, tmp_path, compared
):
    old, new = shutil.copy(text_file, tmp_path / "old.txt"), tmp_path / "new.txt"
    new.write_text(text_file.read_text().upper())
    train(*tiny, *QUICK, f"data.path={old}", "train.steps=1", f"run_dir={tmp_path}/parent")
    if not compared:
        old.unlink()
    train(f"fork={tmp_path}/parent", f"data.path={new}", "train.steps=2", f"run_dir={tmp_path}/fork")
    train(f"fork={tmp_path}/fork", "train.steps=3", f"run_dir={tmp_path}/second")
    shutil.rmtree(tmp_path / "parent")
    for run in ("fork", "second"):
        evaluation.run([str(tmp_path / run), f"output={tmp_path}/result.json", "trainer.accelerator=cpu"])
        assert json.loads((tmp_path / "result.json").read_text())["held_out"] is compared


def test_a_cooldown_falls_from_the_parents_rate_and_holds_its_budget(job, run, tmp_path):
    ramps = ["train.final_free_bits=0.5", "train.final_kl_floor=0.8"]
    train(*job, *QUICK, *ramps, "optimizer.table_lr=0.03", "train.stop_at=5")
    cooled = [f"fork={run}", "cooldown=4", f"run_dir={tmp_path}/cooled"]
    train(*cooled, "train.stop_at=7")
    with pytest.raises(UserError, match=r"cooldown \(4, now 5\)"):
        train(*cooled, "cooldown=5")
    train(*cooled)
    first, last = column(run, "train/lr")[-1], 0.1 * 3e-3
    assert last < first < 3e-3
    wanted = [first + (last - first) * done / 4 for done in (1, 2, 3, 4)]
    assert column(tmp_path / "cooled", "train/lr") == pytest.approx(wanted)
    stored = RunFolder(tmp_path / "cooled").settings()
    assert stored["optimizer"]["table_lr"] == pytest.approx(10 * first)
    assert (stored["model"]["free_bits"], stored["train"]["final_free_bits"]) == (pytest.approx(0.2), None)
    assert (stored["model"]["kl_floor"], stored["train"]["final_kl_floor"]) == (pytest.approx(0.2), None)


def test_a_forks_rate_and_budget_take_effect_and_are_announced(middle, parent, run, caplog):
    caplog.set_level("INFO", "freetf")
    changes = {"optimizer.lr": 6e-3, "model.free_bits": 0.0, "train.stop_at": 11}
    freetf.train({"fork": parent / "checkpoints/step_000010", **changes}, run)
    ours, theirs = history(run)[0], history(parent)[10]
    assert ours["train/lr"] == pytest.approx(2 * theirs["train/lr"])
    assert ours["train/ce"] == theirs["train/ce"] and ours["train/loss"] > theirs["train/loss"]
    assert f"to {ours['train/lr']:.3g}" in caplog.text and "from 0.1 to 0 bits" in caplog.text
    assert (
        json.loads((run / "checkpoints/step_000011/checkpoint.json").read_text())["state"]["best_step"]
        is None
    )


def test_a_fork_may_charge_the_kl_below_the_budget(middle, parent, run):
    freetf.train([middle, "model.kl_floor=1", "train.stop_at=11"], run)
    ours, theirs = history(run)[0], history(parent)[10]
    assert ours["train/ce"] == theirs["train/ce"] and ours["train/loss"] > theirs["train/loss"]
    assert freetf.load(run)[0].config.kl_floor == 1


def test_a_forks_config_starts_where_it_began_though_its_parent_has_gone_on(parent, run, tmp_path):
    last = (parent / "checkpoints/step_000020").rename(tmp_path / "last")
    (parent / "model/config.json").write_text("")  # which a fork does not need
    train(f"fork={parent}", f"run_dir={run}", "train.stop_at=11")
    last.rename(parent / "checkpoints/step_000020")
    for folder in (tmp_path / "again", run):
        train(f"--config={run}/config.yaml", f"run_dir={folder}", "train.stop_at=12")
        assert history(folder) == history(parent)[10:12]


@pytest.mark.parametrize(
    ("name", "text"), [("run.json", '{"format_version": 1}'), ("config.yaml", "data: {}\ntrain: {}")]
)
def test_a_runs_file_that_has_lost_keys_is_named(parent, run, name, text):
    (parent / name).write_text(text)
    for start in ([f"resume={parent}"], [f"fork={parent}", "cooldown=1", f"run_dir={run}"]):
        with pytest.raises(UserError, match=f"{name} is .*damaged"):
            train(*start)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fork=PARENT", "raise train.steps"),
        ("fork=PARENT/checkpoints/step_000015", "step_000010, step_000020"),
        ("fork=PARENT/best cooldown=3 train.steps=30", "leave out train.steps"),
        ("fork=PARENT cooldown=0", "positive"),
        ("fork=PARENT train.steps=30 model.d_ff=48", "model.d_ff"),
        ("fork=PARENT train.steps=30 optimizer=muon", "optimizer.name"),
        ("fork=PARENT train.steps=30 data.vocab_size=300", "data.vocab_size"),
        ("fork=PARENT train.epochs=9 data.seq_len=8", "give train.steps"),
        ("fork=PARENT train.steps=30 run_dir=PARENT/inner", "outside it"),
        ("fork=PARENT train.steps=30 run_dir=PARENT", "different run"),
        ("cooldown=3", "fork=CHECKPOINT"),
        ("resume=PARENT", "leave out run_dir"),
        ("resume=PARENT/checkpoints/step_000010", "fork= starts from a checkpoint"),
    ],
)
def test_a_refusal_changes_nothing(arguments, words, parent, run, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(UserError, match=words):
        train(f"run_dir={run}", *arguments.replace("PARENT", str(parent)).split())
    assert contents(tmp_path) == before and not run.exists()


def test_classes_that_a_folder_names_must_be_named_again(job, run, tmp_path):
    own = [f"+callbacks.rows._target_={__name__}.Rows", "+module._target_=freetf.FreeTransformerModule"]
    train(*job, *own, "train.stop_at=1")
    for start in ([f"resume={run}"], [f"fork={run}", f"run_dir={tmp_path}/fork"]):
        with pytest.raises(UserError, match="never imports") as refusal:
            train(*start)
        repeated = shlex.split(str(refusal.value).splitlines()[0].partition("freetf.train: ")[2])
        assert sorted(repeated) == own
        with pytest.raises(UserError, match="never imports"):
            train(*start, "callbacks={}")
        train(*start, *repeated, f"train.stop_at={len(start) + 1}")
    assert column(tmp_path / "fork", "step") == [3]


def test_a_released_run_resumes_and_forks_by_name(tmp_path):
    old = shutil.copytree(FIXTURES / "unfinished_run_v1", tmp_path / "old")
    train(f"fork={old}", f"run_dir={tmp_path}/fork", "trainer.devices=1", "trainer=auto", *QUICK)
    train(f"resume={old}", "trainer.devices=1", "trainer=auto", *QUICK)
    assert_same_weights(old / "model", tmp_path / "fork/model")


def test_a_lora_runs_fork_finds_the_base_model_in_a_moved_project(tiny, parent, tmp_path):
    project = tmp_path / "project"
    base = shutil.copytree(parent / "model", project / "base")
    lora = [f"init_from={base}", "train.lora_rank=2", "train.steps=2", "train.checkpoint_every=1"]
    train(*tiny, *QUICK, *lora, f"run_dir={project}/a")
    train(f"fork={project}/a/checkpoints/step_000001", f"run_dir={project}/forks/b")
    train(f"--config={project}/a/config.yaml", f"run_dir={project}/again")
    assert_identical(project / "again", project / "a")
    moved = project.rename(tmp_path / "moved")
    assert_same_weights(moved / "forks/b/checkpoints/step_000002", moved / "a")


def test_a_stored_fork_resumes_at_its_place_in_the_data(tmp_path):
    """The fixture left unfinished_run_v1 at step 4, with batches of 2 for 3. Never regenerate it."""
    fork = shutil.copytree(FIXTURES / "fork_run_v2", tmp_path / "fork")
    train(f"resume={fork}", *QUICK)
    assert column(fork, "step") == [5, 6, 7, 8] and column(fork, "tokens")[-1] == 65 * (4 * 3 + 4 * 2)
    assert column(fork, "train/loss")[-1] == pytest.approx(2.569745, abs=1e-4)


def test_a_fork_on_two_ranks_agrees_with_one_on_one(middle, run, tmp_path):
    fork = [middle, *QUICK, "cooldown=2", "train.batch_size=5"]
    train(*fork, f"run_dir={tmp_path}/alone")
    launch([*fork, "trainer=fsdp", f"run_dir={run}"], ranks=2).succeeded()
    assert_agrees(run, tmp_path / "alone")
