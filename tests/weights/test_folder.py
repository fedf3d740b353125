import json

import pytest
import torch

import freetf
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from tests.tiny import tiny_model


@pytest.fixture
def saved(tmp_path):
    model = tiny_model(vocab_size=257, embedding_rank=8, tie_embeddings=True)
    freetf.save(model, byte_tokenizer(), tmp_path / "a model", {"nll": 1.25, "step": 7})
    return model, tmp_path / "a model"


def test_a_folder_gives_back_the_model_and_carries_a_card(saved):
    model, folder = saved
    loaded, tokenizer = freetf.load(folder)
    assert loaded.config == model.config and not loaded.training and tokenizer.encode("a").ids == [97]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert {p.name for p in folder.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "README.md",
    }
    assert len({p.stat().st_mode for p in folder.iterdir()}) == 1
    card = (folder / "README.md").read_text()
    assert "| `nll` | 1.2500 |" in card and "| `embedding_rank` | 8 |" in card


def test_a_compiled_model_loads_into_an_uncompiled_one(saved):
    model, folder = saved
    freetf.save(torch.compile(model, backend="eager"), byte_tokenizer(), folder)
    assert freetf.load(folder)[0].state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_off_file_is_named(saved, name):
    path = saved[1] / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=name):
        freetf.load(saved[1])


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 99}, "upgrade"), ({"d_ff": 50}, "do not fit"), ({"d_ff": "x"}, "wrong type")],
)
def test_an_edited_config_is_explained(saved, change, words):
    path = saved[1] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=words):
        freetf.load(saved[1])


def test_another_kind_of_model_is_neither_loaded_nor_overwritten(saved, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match="from_pretrained"):
        freetf.load(tmp_path)
    with pytest.raises(UserError, match="another kind"):
        freetf.save(saved[0], byte_tokenizer(), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_saving_does_not_replace_a_readme_of_the_users(saved, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        freetf.save(saved[0], byte_tokenizer(), tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_hub_name_is_downloaded_and_a_mistyped_path_is_not(saved, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or saved[1])
    assert freetf.load("owner/model")[0].config == saved[0].config
    for path in ("runs/a", "./owner/model", "model"):
        with pytest.raises(UserError, match="does not exist"):
            freetf.load(path)
    assert set(asked) == {"owner/model"}
