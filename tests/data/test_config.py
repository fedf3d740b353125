import dataclasses
from pathlib import Path

import pytest
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from freetf.data.config import DataConfig
from freetf.errors import UserError

PRESETS = sorted((Path(__file__).parents[2] / "conf" / "data").glob("*.yaml"))
NEEDED = {"files": ["path=a"], "hf": ["hub_name=a/b"], "mixture": ["sources.a={path: a, weight: 3}"]}


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_presets_fit_the_schema_and_survive_storage(preset):
    overrides = OmegaConf.from_dotlist(NEEDED.get(preset.stem, []))
    config = OmegaConf.to_object(OmegaConf.merge(DataConfig, OmegaConf.load(preset), overrides))
    assert DataConfig(**dataclasses.asdict(config)) == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "files"}, "Set data.path"),
        ({"path": "a.txt"}, "data.path does not apply"),
        ({"val_fraction": 1.0, "seq_len": 0}, "val_fraction.*\n.*seq_len"),
        ({"source": "files", "path": "a", "prompt_field": "q"}, "together"),
        ({"source": "mixture", "sources": {"a": {"path": "a", "weight": 0}}}, "data.sources.a.weight"),
        ({"source": "mixture", "sources": {"a": {"path": "a", "wieght": 1}}}, "a.wieght is unknown"),
        ({"source": "mixture", "sources": {"a": {"path": "a", "weight": "x"}}}, "a.weight must be of type"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**keys)


def test_absolute_changes_local_paths_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.json").touch()
    config = DataConfig(source="mixture", sources={"a": {"path": "*.txt"}}, tokenizer="t.json").absolute()
    assert (config.sources["a"].path, config.tokenizer) == (str(tmp_path / "*.txt"), str(tmp_path / "t.json"))
    assert DataConfig(tokenizer="owner/model").absolute().tokenizer == "owner/model"


def test_mixture_from_a_command_line():
    ConfigStore.instance().store("data_schema_under_test", DataConfig)
    overrides = ["source=mixture", "+sources.a={path:books,weight:3}", "+sources.b.source=stdlib"]
    with initialize(version_base="1.3"):
        sources = OmegaConf.to_object(compose("data_schema_under_test", overrides)).sources
    assert (sources["a"].path, sources["a"].weight, sources["b"].source) == ("books", 3, "stdlib")
