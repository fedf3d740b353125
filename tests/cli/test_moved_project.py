import json
import shutil

import pytest

from freetf.cli import cache, evaluation
from freetf.config.stored import relocated
from freetf.data.config import DataConfig
from tests.jobs import train


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    old = tmp_path_factory.mktemp("moving") / "old"
    (old / "texts").mkdir(parents=True)
    (old / "texts/t.jsonl").write_text("".join(f'{{"text": "Line number {i}."}}\n' for i in range(60)))
    (old / "val.txt").write_text("Text of its own.")
    for name, held_out in {"a": "data.val_fraction=0.2", "b": f"data.val_path={old}/val.txt"}.items():
        train(
            *("model=free_tiny", "model.n_layers=2", "data=files", f"data.path={old}/texts/t.jsonl"),
            *("data.tokenizer=bytes", "data.seq_len=16", f"data.cache_dir={old}/cache", "train.steps=1"),
            *("train.batch_size=2", "train.sample_tokens=0", "train.particles=0", "logger=none"),
            *("trainer.accelerator=cpu", held_out, f"run_dir={old}/runs/{name}"),
        )
    return old.rename(old.with_name("new"))


def score(project, output, *arguments, run="a"):
    evaluation.run(
        [f"checkpoint={project}/runs/{run}", f"output={output}", "trainer.accelerator=cpu", *arguments]
    )
    return json.loads(output.read_text())


@pytest.mark.parametrize("named", [[], ["data.path={}"], ["data=files", "data.path={}"]])
def test_a_moved_project_is_scored_on_its_held_out_text(project, tmp_path, caplog, named):
    copy = shutil.copy(project / "texts/t.jsonl", tmp_path / "renamed.jsonl")
    result = score(project, tmp_path / "a.json", *(argument.format(copy) for argument in named))
    summary = json.loads((project / "runs/a/summary.json").read_text())
    assert result["split"] == "val" and result["scored_tokens"] == summary["scored_tokens"]
    assert result["nll"] == pytest.approx(summary["nll"], abs=1e-5)
    assert not caplog.records and not project.with_name("old").exists()


def test_globs_and_mixtures_are_found_and_a_lost_cache_is_not_made_again(project):
    old = project.with_name("old")
    sources = {"a": {"path": f"{old}/texts/*.jsonl"}, "b": {"path": f"{old}/gone.txt"}}
    stored = DataConfig("mixture", sources=sources, cache_dir=f"{old}/texts")
    found = relocated(stored, project / "runs/a")
    assert [part.path for part in found.sources.values()] == [f"{project}/texts/*.jsonl", f"{old}/gone.txt"]
    assert found.cache_dir is None


def test_a_validation_source_moves_too_and_gives_way_to_other_data(project, tmp_path, caplog):
    def tokens(*arguments):
        return score(project, tmp_path / "a.json", *arguments, run="b")["scored_tokens"]

    (other := tmp_path / "other.txt").write_text("Other.")
    assert tokens() == tokens("data=files", f"data.path={project}/texts") == len("Text of its own.") + 1
    assert tokens(f"data.path={other}") == len("Other.") + 1 and not caplog.records
    assert tokens(f"data.val_path={other}") == len("Other.") + 1


def test_the_cache_still_knows_the_runs_that_moved_with_it(project, capsys):
    cache.run([str(project / "cache")])
    assert "new/runs/a" in (listing := capsys.readouterr().out) and "old/runs" not in listing
