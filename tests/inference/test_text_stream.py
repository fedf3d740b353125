import random

import pytest
from tokenizers import Tokenizer, decoders, models

from freetf import generate
from freetf.inference.decoding import Sampler
from freetf.inference.generation import TextStream
from tests.tiny import tiny_model

SPACE, WORD = 256, 257


@pytest.fixture(scope="module")
def tokenizer():
    """In the style of Llama 2: id b is the byte b, for the characters that have no token."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁word"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("prompt", "drawn", "text"),
    [
        ([WORD], [*"\n🌊海".encode(), WORD], "\n🌊海 word"),
        ([*"🌊海".encode()], [*"辺!".encode()], "辺!"),
        ([WORD], [*"é海🌊".encode()[:-1]], "é海\ufffd"),
        ([*"é".encode()], [0x80, *"海".encode(), SPACE, WORD], "\ufffd海  word"),
        ([*"\ufffd".encode()], [WORD], " word"),
    ],
)
def test_byte_tokens_come_out_once_and_whole(tokenizer, monkeypatch, streaming, prompt, drawn, text):
    script, pieces = iter(drawn), []
    monkeypatch.setattr(Sampler, "__call__", lambda _, scores, __: scores.long().new_tensor([[next(script)]]))
    on_text = (lambda _, piece: pieces.append(piece)) if streaming else None
    (done,) = generate(
        tiny_model(vocab_size=258), tokenizer, [prompt], max_new_tokens=len(drawn), on_text=on_text
    )
    assert done.text == text and "".join(pieces) == text * streaming


def test_any_tokens_decode_as_their_bytes_do(tokenizer):
    rng, words = random.Random(0), {SPACE: b" ", WORD: b" word"}
    parts = [[SPACE], [WORD], [0xE6], [0x80], *([*char.encode()] for char in "a \né海🌊\ufffd")]
    for _ in range(200):
        tokens = [token for part in rng.choices(parts, k=8) for token in part]
        stream, raw = TextStream(tokenizer, [WORD]), b""
        for count, token in enumerate(tokens, 1):
            raw += words.get(token) or bytes([token])
            assert stream.text(tokens[:count]) == raw.decode(errors="replace")
