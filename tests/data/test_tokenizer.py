import itertools

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from freetf.data import encoding
from freetf.data import tokenizer as tokenizer_module
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.tokenizer import END_OF_TEXT, byte_tokenizer, encode_text, token_bytes, train_bpe
from freetf.errors import UserError


def trained(kind, texts):
    if kind in ("byte_level", "added_phrase"):
        tokenizer = train_bpe(texts, 400)
        tokenizer.add_tokens(["the cat"] if kind == "added_phrase" else [])
        return tokenizer
    tokenizer = Tokenizer(models.BPE())
    if kind == "sentencepiece":  # No pre-tokenizer, so merges cross the spaces.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}|\W?\p{L}+|\W+"), "isolated")
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["</s>"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def test_byte_tokenizer_ids_are_bytes():
    text = "".join(map(chr, range(0x900))) + "🙂" + END_OF_TEXT
    assert encode_text(byte_tokenizer(), [text]) == [list(text.encode())]


def test_given_tokenizer_adds_nothing_and_is_left_unchanged(jsonl, scored):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(f"{END_OF_TEXT} $A", None, [(END_OF_TEXT, 256)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20)
    before = tokenizer.to_str()
    assert encode_text(tokenizer, ["hello"]) == [list(b"hello")]
    corpus = prepare(DataConfig(source="files", path=str(jsonl(["hello"]))), tokenizer=tokenizer, split="all")
    assert scored(corpus) == [*b"hello", 256]
    assert tokenizer.to_str() == before and not tokenizer.encode_special_tokens


@pytest.mark.parametrize("kind", ["byte_level", "added_phrase", "sentencepiece", "regex"])
def test_long_document_gets_the_ids_that_it_would_get_whole(kind, texts, tmp_path, monkeypatch, scored):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 50)
    text = "\n".join(texts) + " " * 501 + "the" * 300 + "。日本語" * 200
    (tmp_path / "a.txt").write_bytes(text.encode())
    tokenizer = trained(kind, [*texts, "。"])
    corpus = prepare(
        DataConfig(source="files", path=str(tmp_path / "a.txt")), tokenizer=tokenizer, split="all"
    )
    assert scored(corpus) == [*tokenizer.encode(text).ids, corpus.eos_id]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_pairs_decode_to_their_text_where_a_token_spans_the_join(kind, texts, jsonl, scored):
    tokenizer = trained(kind, texts)
    if kind == "sentencepiece":
        tokenizer.decoder = decoders.Metaspace()
    pairs = [{"q": "the ", "a": "cat"}, {"q": "the cat " * 20 + "s", "a": "at"}, {"q": "th", "a": "e"}]
    config = DataConfig(source="files", path=str(jsonl(pairs)), prompt_field="q", completion_field="a")
    corpus = prepare(config, tokenizer=tokenizer, split="all")
    batch = corpus.validation()["files"].batch([0])
    ids = [*batch["tokens"][batch["mask"]].tolist(), corpus.eos_id]
    ends = [i for i, token in enumerate(ids) if token == corpus.eos_id]
    decoded = [tokenizer.decode(ids[a + 1 : b]) for a, b in itertools.pairwise(ends)]
    assert decoded == [pair["q"] + pair["a"] for pair in pairs]
    assert "cat" in tokenizer.decode(scored(corpus))


def test_hub_tokenizer(load, jsonl, texts, scored, tmp_path, monkeypatch):
    tokenizer = train_bpe(texts, 300)
    tokenizer.save(str(tmp_path / "downloaded.json"))
    hub = {("openai-community/gpt2", "tokenizer.json"): tmp_path / "downloaded.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name, **_: hub[name])
    corpus = load(jsonl(["the cat"]), "all", tokenizer="openai-community/gpt2")
    assert scored(corpus) == [*tokenizer.encode("the cat").ids, corpus.eos_id]
    with pytest.raises(UserError, match="nobody/nothing is not a path"):
        load(jsonl(["the cat"]), "all", tokenizer="nobody/nothing")


def test_validation_alone_tokenizes_no_training_text(jsonl, texts, scored, tmp_path):
    config = DataConfig(source="files", path=str(jsonl(texts)), max_tokens=900, cache_dir=str(tmp_path / "c"))
    alone = prepare(config, tokenizer=byte_tokenizer(), training=False)
    assert len(list(tmp_path.glob("c/*/shards/*/manifest.json"))) == 1
    whole = prepare(config, tokenizer=byte_tokenizer())
    assert (scored(alone), alone.fingerprint) == (scored(whole), whole.fingerprint)


def test_bytes_of_sentencepiece_tokens():
    tokenizer = Tokenizer(models.BPE({"▁é": 0, "<0xE2>": 1, "a": 2}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["</s>"])
    assert token_bytes(tokenizer) == [3, 1, 1, 0]


def test_ids_above_16_bits_are_kept(load, jsonl, scored, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    keys = {"tokenizer": str(tmp_path / "tokenizer.json"), "split": "all"}
    assert scored(load(jsonl(["w65536 w69999"]), eos_token="w1", **keys)) == [65_536, 69_999, 1]
    with pytest.raises(UserError, match=r"data\.eos_token"):
        load(jsonl(["w2"]), **keys)


def test_bpe_never_sees_held_out_text(load, tmp_path):
    (tmp_path / "a.txt").write_text("ab " * 900 + "zq " * 100)
    vocab = load(tmp_path / "a.txt", tokenizer="bpe", val_fraction=0.1).tokenizer.get_vocab()
    assert "ab" in vocab and "zq" not in vocab


def test_bpe_sample_is_bounded_and_spread(load, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(tokenizer_module, "MIN_SAMPLE_BYTES", 40_000)
    monkeypatch.setattr(tokenizer_module, "SAMPLE_BYTES_PER_TOKEN", 1)
    monkeypatch.setattr(
        tokenizer_module, "train_bpe", lambda texts, size: seen.extend(texts) or byte_tokenizer()
    )
    (tmp_path / "a.txt").write_text("a " * 50_000 + "z " * 50_000)
    load(tmp_path / "a.txt", tokenizer="bpe")
    assert sum(map(len, seen)) < 60_000 and set("".join(seen)) == set("a z")
