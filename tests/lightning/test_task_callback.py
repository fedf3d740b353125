"""Tasks that run during training."""

import csv
import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import freetf
from freetf.errors import UserError
from freetf.inference.harness import HarnessModel
from freetf.inference.tasks import run_tasks
from freetf.lightning.tasks import Tasks
from freetf.weights.checkpoint import checkpoint_path
from tests.inference.test_tasks import ROWS, TASKS, write_task
from tests.jobs import Job, assert_same_weights, column, finish, history, rank_environments, train
from tests.lightning.test_stock_trainer import assert_equal, corpus, fresh, trainer

pytestmark = pytest.mark.slow

NAMES = ["complete", "read", "write"]
# Both layouts in one job, since each process takes seconds to import the harness.
BOTH_LAYOUTS = """
import sys, freetf
for layout in ("ddp", "fsdp"):
    freetf.train([*sys.argv[1:], f"trainer={layout}"], layout)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[:3])))
    for name in NAMES:
        write_task(folder, name, **TASKS[name])
    write_task(folder, "lost", dataset_kwargs={"data_files": str(folder / "nothing.jsonl")})
    return folder


@pytest.fixture
def keys(folder):
    return ["tasks.names=[complete,read,write]", f"tasks.task_dir={folder}", "tasks.batch_size=2"]


def assert_only_adds_results(run, reference, folder, steps):
    without = [{k: v for k, v in line.items() if not k.startswith("tasks/")} for line in history(run)]
    assert without == history(reference)
    assert_same_weights(run, reference)
    assert [line["step"] for line in history(run) if "tasks/write/exact_match" in line] == steps
    expected = run_tasks(*freetf.load(checkpoint_path(run, 20)), NAMES[:2], include_path=folder)
    found = column(run, "tasks/complete/perplexity")
    assert found[-1] == pytest.approx(expected["complete"]["perplexity"], rel=1e-4) and found[0] != found[-1]
    bits = column(run, "tasks/read/bits_per_byte")[-1]
    assert bits == pytest.approx(expected["read"]["bits_per_byte"], rel=1e-4)


def test_tasks_may_join_a_run_when_it_resumes(job, run, keys, folder, unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(*job, "train.stop_at=7")
    train(*job, *keys, "tasks.every=6", "logger=tensorboard")
    assert_only_adds_results(run, unbroken().run, folder, [12, 18, 20])
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("tasks/complete/perplexity")
    assert [event.step for event in events] == [12, 18, 20]


def test_tasks_on_two_ranks_leave_training_as_it_was(tiny, keys, folder, unbroken, tmp_path):
    (script := tmp_path / "both.py").write_text(BOTH_LAYOUTS)
    jobs = [Job([*tiny, *keys, "tasks.every=15"], (), env, tmp_path, script) for env in rank_environments(2)]
    assert "\r" not in finish(*jobs).succeeded()  # no progress bars
    for layout in ("ddp", "fsdp"):
        assert_only_adds_results(
            tmp_path / layout, unbroken(f"trainer={layout}", ranks=2).run, folder, [15, 20]
        )


def test_a_task_that_cannot_be_loaded_fails_before_anything_is_written(job, run, keys):
    with pytest.raises(UserError, match="cannot load lost"):
        train(*job, *keys, "tasks.names=[lost]")
    assert not run.exists()


class Noisy(freetf.FreeTransformer):
    def __init__(self, config):
        super().__init__(config)
        self.dropout = torch.nn.Dropout(0.5)

    def embed(self, tokens):
        return self.dropout(super().embed(tokens))


def test_a_stock_trainer_logs_and_monitors_tasks_and_outlives_their_failure(
    text_file, folder, tmp_path, monkeypatch, caplog
):
    def fit(**options):
        module = fresh(Noisy)
        trainer(max_steps=5, limit_val_batches=0, **options).fit(module, datamodule=corpus(text_file))
        return module

    def fail_once(*_):
        monkeypatch.undo()
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(HarnessModel, "loglikelihood", fail_once)
    tasks, logger = Tasks(["complete"], every=2, include_path=folder), CSVLogger(tmp_path)
    best = ModelCheckpoint(tmp_path, monitor="tasks/complete/perplexity", every_n_train_steps=4)
    module = fit(callbacks=[tasks, best], logger=logger)
    assert_equal(module, fit())
    assert tasks.metrics == run_tasks(module.model.eval(), tasks.tokenizer, ["complete"], include_path=folder)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        logged = {int(row["step"]): float(row[best.monitor]) for row in csv.DictReader(file)}
    assert list(logged) == [4, 5] and best.best_model_score == pytest.approx(logged[4])
    assert "no task results at step 2: out of memory" in caplog.text
