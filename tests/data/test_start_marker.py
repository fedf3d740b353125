"""An imported model is tuned behind the start marker that it generates behind."""

import json

import pytest
from tokenizers import processors

import freetf
from freetf.data import shards
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.tokenizer import byte_tokenizer
from freetf.runs import spec
from freetf.runs.folder import RunFolder
from freetf.runs.held_out import run_corpus
from freetf.runs.settings import as_settings
from freetf.weights.description import find_start
from tests.tiny import tiny_model

END, START = 256, 257
PAIRS = {"prompt_field": "q", "completion_field": "a"}


def marking(template="<s> $A"):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<s>"])
    markers = [("<s>", START), ("<|endoftext|>", END)]
    tokenizer.post_processor = processors.TemplateProcessing(template, None, markers)
    return tokenizer


@pytest.fixture
def marked(tmp_path, jsonl):
    def marked(rows, template="<s> $A", **keys):
        config = DataConfig("files", str(jsonl(rows)), seq_len=8, cache_dir=str(tmp_path / "cache"), **keys)
        tokenizer = marking(template)
        model = freetf.FreeTransformerConfig(bos_id=find_start(tokenizer))
        return prepare(config, tokenizer=tokenizer, split="all", model=model)

    return marked


def test_each_pair_begins_with_the_marker_which_is_not_scored(marked, scored):
    pairs = [("a", "b"), ("", "cd"), ("efg", "hij"), ("kl", "mnopqrstu"), ("v", "w")]
    corpus = marked([{"q": q, "a": a} for q, a in pairs], **PAIRS)
    (windows,) = corpus.validation().values()
    batch = windows.batch(range(len(windows)))
    assert batch["tokens"][0, :7].tolist() == [START, *b"ab", END, START, *b"cd"]
    assert batch["documents"][0, :7].tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert batch["tokens"][:, 0].tolist() == [START, START, START, ord("n"), START]
    assert scored(corpus) == [i for _, a in pairs for i in (*a.encode(), END)]
    assert "sample: '<s>a', then scored: 'b<|endoftext|>'" in corpus.describe()


def test_a_long_document_gets_one_marker(marked, scored, monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    texts = ["word " * 4000, "<s>"]
    assert scored(marked(texts)) == [i for text in texts for i in (*text.encode(), END)]
    (folder,) = (path for path in (tmp_path / "cache/v2/shards").iterdir() if path.is_dir())
    stream = shards.TokenStream(folder)
    assert (stream.ids(0, len(stream)) == START).nonzero()[0].tolist() == [0, 20_002]


@pytest.mark.parametrize("template", ["$A", "$A <s>", "<|endoftext|> $A"])
def test_other_tokenizers_get_no_further_marker(marked, template):
    corpus = marked(["ab", "c"], template)
    assert "start" not in corpus.fingerprint
    assert corpus.validation()["files"].batch([0])["tokens"][0, :5].tolist() == [END, *b"ab", END, *b"c"]


@pytest.mark.parametrize("bos_id", [START, None])
def test_a_run_is_trained_scored_and_prompted_behind_one_marker(tmp_path, jsonl, bos_id):
    model, tokenizer = tiny_model(vocab_size=258, bos_id=bos_id, eos_id=END), marking()
    freetf.save(model, tokenizer, tmp_path / "base")
    path, run = jsonl([{"q": f"{i}?", "a": "yes"} for i in range(8)]), tmp_path / "run"
    settings = [
        *(f"init_from={tmp_path}/base", "data=files", f"data.path={path}", "data.seq_len=8", "logger=none"),
        *("data.prompt_field=q", "data.completion_field=a", "train.steps=2", "train.batch_size=1"),
        *("train.sample_tokens=0", "trainer.accelerator=cpu"),
    ]
    freetf.train([*settings, "train.stop_at=1"], run)
    assert freetf.train(settings, run).step == 2
    trained = spec.make_spec(as_settings(settings)).prepare_data(RunFolder(run).stored_fingerprint())
    assert trained.fingerprint == json.loads((run / "run.json").read_text())["fingerprint"]
    config = freetf.load(run)[0].config
    scoring = run_corpus(RunFolder(run), config, tokenizer).validation()["files"]
    assert trained.train_batch([0], 0)["tokens"][0, 0] == scoring.batch([0])["tokens"][0, 0] == config.bos_id
    assert config.bos_id == (bos_id or END)
