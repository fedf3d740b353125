"""A stored model keeps its start marker and its sampling settings, in freetf and in transformers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import Trainer
from tokenizers import processors

import freetf
import freetf.hf
from freetf.cli import export
from freetf.data.tokenizer import END_OF_TEXT, byte_tokenizer
from freetf.errors import UserError
from tests.jobs import edit_json
from tests.tiny import tiny_model
from tests.weights.test_pretrained import write

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
END, START = 256, 257


def marking(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        template, None, [("<s>", START), (END_OF_TEXT, END)]
    )
    return tokenizer


def assert_marker(folder, bos_id, scratch):
    """In freetf, in transformers, and after transformers has saved it again."""
    assert freetf.load(folder)[0].config.bos_id == bos_id
    for source in (folder, scratch):
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        assert tokenizer("ab").input_ids == ([*b"ab"] if bos_id is None else [bos_id, *b"ab"])
        assert model.generation_config.bos_token_id == bos_id
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    assert freetf.load(scratch)[0].config.bos_id == bos_id


@pytest.mark.parametrize(("template", "bos_id"), [("$A", None), ("<s> $A", START), ("$A <s>", None)])
def test_an_import_takes_the_marker_that_its_tokenizer_adds(tmp_path, template, bos_id):
    write(tmp_path)
    marking(template).save(str(tmp_path / "tokenizer.json"))
    assert freetf.from_pretrained(tmp_path, latent_bits=2, latent_init="live")[0].config.bos_id == bos_id


@pytest.mark.parametrize("template", ["$A", f"<s> $A {END_OF_TEXT}"])
@pytest.mark.parametrize("bos_id", [None, END, START])
def test_transformers_adds_the_models_marker_and_no_other(tmp_path, template, bos_id):
    freetf.save(tiny_model(vocab_size=258, eos_id=END, bos_id=bos_id), marking(template), tmp_path / "a")
    assert_marker(tmp_path / "a", bos_id, tmp_path / "b")


@pytest.mark.parametrize(
    ("init", "template", "step", "fingerprint", "bos_id"),
    [
        ("live", "<s> $A", 9, None, END),
        ("live", "$A", 9, {}, END),
        ("live", "$A", 9, {"loader": "own"}, None),
        ("live", "$A", 9, {"template": "x"}, None),
        ("gated", "<s> $A", None, None, START),
        ("gated", "<s> $A", 9, None, START),
        ("gated", "<s> $A", 9, {"start": "257"}, START),
        ("gated", "<s> $A", 9, {"loader": "own"}, START),
        ("gated", "<s> $A", 9, {}, END),  # the run began before imports got their marker
        ("gated", "$A", None, None, None),
        ("gated", "$A", 9, None, END),
        ("gated", "$A", 9, {}, END),
        ("gated", "$A", 9, {"template": "x"}, None),
    ],
)
def test_an_older_folder_gets_the_marker_that_it_was_trained_behind(
    tmp_path, init, template, step, fingerprint, bos_id
):
    run = tmp_path / "run"
    freetf.save(tiny_model(vocab_size=258, eos_id=END, latent_init=init), marking(template), run / "model")
    stored = json.loads((run / "model/config.json").read_text()) | {"format_version": 1, "step": step}
    del stored["bos_id"], stored["chat_prompts"]
    (run / "model/config.json").write_text(json.dumps(stored))
    if fingerprint is not None:
        (run / "checkpoints").mkdir()
        (run / "config.yaml").write_text("data: {source: files}")
        (run / "run.json").write_text(json.dumps({"fingerprint": fingerprint}))
    assert_marker(run / "model", bos_id, tmp_path / "again")


@pytest.mark.parametrize(("run", "bos_id"), [("free_tiny-files-524bd7", END), ("chats", None)])
def test_the_export_of_an_older_run_records_its_marker(tmp_path, run, bos_id):
    export.run([str(FIXTURES / "unfinished_pairs_v2/runs" / run), str(tmp_path / "out")])
    assert_marker(tmp_path / "out", bos_id, tmp_path / "again")


def test_format_4_opens():
    config = freetf.load(FIXTURES / "prompted_model_v4")[0].config
    assert (config.bos_id, config.chat_prompts) == (START, True)
    assert config.sampling == {"temperature": 0.6, "top_p": 0.9} and config.chat_template


@pytest.mark.parametrize(
    ("stored", "sampling"),
    [
        ({}, None),
        ({"do_sample": False}, {"temperature": 0}),
        ({"temperature": 0.6}, {"temperature": 0}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 3}, {"temperature": 0.6, "top_k": 3}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.8}, {"temperature": 1, "top_p": 0.8}),
        ({"do_sample": True, "top_k": None, "top_p": 1.0}, {"temperature": 1, "top_k": 50}),
    ],
    ids=str,
)
def test_sampling_settings_are_imported_and_kept_as_transformers_applies_them(tmp_path, stored, sampling):
    write(tmp_path, vocab_size=257)
    edit_json(tmp_path / "generation_config.json", **stored)
    freetf.save(*freetf.from_pretrained(tmp_path, latent_bits=0), tmp_path / "ours")
    assert freetf.load(tmp_path / "ours")[0].config.sampling == sampling

    def scores(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
        return model.generate(torch.tensor([[*b"ab"]]), **options).scores[0]

    torch.testing.assert_close(scores(tmp_path / "ours"), scores(tmp_path), atol=1e-4, rtol=0)


def test_settings_that_cannot_be_applied_are_named(tmp_path, caplog):
    write(tmp_path)
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1.1, num_beams=1)
    freetf.from_pretrained(tmp_path, latent_bits=0)
    assert "asks for repetition_penalty=1.1 in" in caplog.text
    edit_json(tmp_path / "generation_config.json", do_sample=True, top_k="many")
    with pytest.raises(UserError, match="not a number"):
        freetf.from_pretrained(tmp_path)


def test_a_run_and_save_pretrained_keep_the_sampling_settings(tmp_path):
    sampling, run = {"temperature": 0.6, "top_p": 0.9}, tmp_path / "run"
    freetf.save(
        tiny_model(vocab_size=257, eos_id=END, sampling=sampling), byte_tokenizer(), tmp_path / "base"
    )
    (tmp_path / "d.jsonl").write_text("".join(f'{{"text": "number {i} is here"}}\n' for i in range(40)))
    keys = "data=files data.seq_len=8 logger=none train.steps=1 train.batch_size=1 train.particles=0"
    paths = [f"init_from={tmp_path}/base", f"data.path={tmp_path}/d.jsonl"]
    freetf.train([*keys.split(), *paths, "train.sample_tokens=0", "trainer.accelerator=cpu"], run)
    shutil.copytree(run / "model", tmp_path / "again", ignore=shutil.ignore_patterns("generation*"))
    transformers.AutoModelForCausalLM.from_pretrained(run / "model").save_pretrained(tmp_path / "again")
    for folder in (run / "model", run / "checkpoints/step_000001", tmp_path / "again"):
        assert freetf.load(folder)[0].config.sampling == sampling


def test_a_lightning_checkpoint_gives_back_the_marker(tmp_path, caplog):
    (tmp_path / "d.txt").write_text("some words, and more words\n" * 99)
    config = freetf.DataConfig(source="files", path=str(tmp_path / "d.txt"), tokenizer="bytes", seq_len=8)
    trainer = Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0, barebones=True)
    module = freetf.FreeTransformerModule(tiny_model(vocab_size=257).float())
    trainer.fit(module, datamodule=freetf.CorpusDataModule(config, batch_size=1))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")

    def bos_id(**arguments):
        return freetf.FreeTransformerModule.load_from_checkpoint(path, **arguments).model.config.bos_id

    assert bos_id() == bos_id(model=tiny_model(vocab_size=257)) == END
    older = torch.load(path)
    del older["freetf"]["bos_id"], older["hyper_parameters"]["model"]["bos_id"]
    torch.save(older, path)
    assert bos_id() == END and "start marker" not in caplog.text
    imported = freetf.FreeTransformer(replace(module.model.config, latent_init="gated", bos_id=None))
    torch.save(older | {"state_dict": imported.state_dict(prefix="model.")}, path)
    assert bos_id(model=imported) is None and "start marker" in caplog.text
