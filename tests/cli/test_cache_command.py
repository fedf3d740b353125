import gc
import shutil
from pathlib import Path

import pytest

from freetf.cli import cache
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.inventory import using_cache
from freetf.errors import UserError
from freetf.runs.folder import RunFolder
from tests.jobs import train

pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path, capsys):
    def command(*arguments):
        gc.collect()  # A corpus counts as in use while it lives.
        capsys.readouterr()
        assert cache.run([str(tmp_path / "cache"), *arguments]) == 0
        return capsys.readouterr().out

    return command


def corpus(folder, name, **options):
    if not (path := folder / f"{name}.txt").exists():
        path.write_text(f"All about {name}. " * 200)
    config = DataConfig("files", str(path), tokenizer="bytes", seq_len=8, cache_dir=f"{folder}/cache")
    return prepare(config, **options)


def entries(listing, *words):
    return [line.split()[0] for line in listing.splitlines() if all(word in line for word in words)]


def test_only_what_no_job_and_no_run_needs_is_removed(tmp_path, command, caplog):
    corpus(tmp_path, "spare"), corpus(tmp_path, "trained")
    held = corpus(tmp_path, "held")
    train(
        *("model=free_tiny", "model.n_layers=2", "data=files", f"data.path={tmp_path}/trained.txt"),
        *("data.tokenizer=bytes", "data.seq_len=8", f"data.cache_dir={tmp_path}/cache", "logger=none"),
        *("train.steps=2", "train.stop_at=1", "train.batch_size=1", "train.sample_tokens=0"),
        *("trainer.accelerator=cpu", f"run_dir={tmp_path}/run"),
    )
    corpus(
        tmp_path, "trained", stored_fingerprint=RunFolder(tmp_path / "run").stored_fingerprint()
    )  # as a resume would
    before = command()
    spare, running, trained = (entries(before, f"{name}.txt") for name in ("spare", "held", "trained"))
    assert len(spare) == 4 and entries(before, "nothing") == spare and "kB" in before
    assert entries(before, "a running job") == running and entries(before, "the run in") == trained
    command("--remove-unused")
    assert sorted(entries(command(), "v2/")) == sorted(running + trained)
    with pytest.raises(UserError, match="a running job uses"):
        command("--remove", running[0], "--force")
    for name in trained:
        with pytest.raises(UserError, match="prepare it again"):
            command("--remove", name)

    (tmp_path / "trained.txt").unlink()
    assert "only copy" in command("--remove-text") and len(entries(command(), " text ")) == 2
    with pytest.raises(UserError, match=r"only copy for the run in .*run"):
        command("--remove", trained[1])
    command("--remove", trained[1], "--force")
    assert "only copy" in caplog.text and trained[1] not in command()

    del held
    shutil.rmtree(tmp_path / "run")
    command("--remove-unused")
    assert not [path for kind in ("text", "shards") for path in tmp_path.glob(f"cache/v2/{kind}/*")]


def test_tokenized_text_can_go(tmp_path, command):
    expected = corpus(tmp_path, "a").train_batch([0, 1], 0)["tokens"].tolist()
    assert "Removed the text" in command("--remove-text")
    assert corpus(tmp_path, "a").train_batch([0, 1], 0)["tokens"].tolist() == expected
    assert not list(tmp_path.glob("cache/v2/text/*"))


def test_nothing_is_removed_while_a_job_prepares(tmp_path, command):
    corpus(tmp_path, "a")
    with using_cache(DataConfig(cache_dir=f"{tmp_path}/cache")), pytest.raises(UserError, match="preparing"):
        command("--remove-unused")


def test_version_1_is_removed_only_by_name_and_force(tmp_path, command):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/cache_v1", tmp_path / "cache")
    names = entries(command(), "unknown")
    assert "v1 stay" in command("--remove-unused") and len(names) == 5
    for wrong, message in (([names[0]], "earlier version"), (["../plain.jsonl"], "no entry")):
        with pytest.raises(UserError, match=message):
            command("--remove", *wrong)
    command("--remove", *names, "--force")
    assert not list(tmp_path.glob("cache/v1/*/*")) and (tmp_path / "cache/plain.jsonl").exists()
