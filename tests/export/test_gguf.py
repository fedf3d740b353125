import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from gguf import GGUFReader
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import freetf
from freetf.data.chat import PLAIN_TEMPLATE
from freetf.data.prompts import PromptEncoder
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.export import export_model, gguf
from freetf.export.gguf.server import serving
from tests.export.gguf_models import IMPORTS, LLAMA3, TEXTS, byte_level, from_scratch, imported, sentencepiece

pytestmark = pytest.mark.slow
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on the PATH")

UNEVEN = "{% for m in messages %}<s> {{ m.role }}</s>{{ m.content }}</s>{% endfor %}"
CHAT = [
    {"role": "user", "content": "Wie spät ist es? 你好"},
    {"role": "assistant", "content": "It's 12:45."},
    {"role": "user", "content": "the other 100200 nails"},
]


@pytest.fixture
def no_llama_cpp(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture(params=[pytest.param("served", marks=needs_llama_cpp), "read back"])
def either_check(request):
    if request.param == "read back":
        request.getfixturevalue("no_llama_cpp")


def export(tmp_path, model, tokenizer, name="out", **options):
    if not (tmp_path / "model").exists():
        freetf.save(model, tokenizer, tmp_path / "model")
    return export_model(tmp_path / "model", tmp_path / name, "gguf", **options)


def printed(lines, program):
    (words,) = (shlex.split(line) for line in lines if line.startswith(f"{program} "))
    return words


@contextmanager
def printed_server(lines, folder, *more):
    """The server of the printed command, on a free port."""
    arguments = printed(lines, "llama-server")[1:]
    assert arguments[-4:] == ["--host", "127.0.0.1", "--port", "8080"]
    with serving(folder, [*arguments[:-4], "--threads", "1", "--device", "none", *more]) as server:
        yield server


def choosing(code):
    return {"lora": [{"id": code - 1, "scale": 1}]} if code else {}


def greedy(model, tokenizer, prompt, **options):
    return freetf.generate(model, tokenizer, [prompt], temperature=0, max_new_tokens=12, **options)[0].text


def served_greedy(server, prompt, **fields):
    """The text that OpenAI's API gives."""
    request = {"temperature": 0, "max_tokens": 12} | fields
    if isinstance(prompt, str):
        return server.ask("/v1/completions", request | {"prompt": prompt})["choices"][0]["text"]
    return server.ask("/v1/chat/completions", request | {"messages": prompt})["choices"][0]["message"][
        "content"
    ]


@needs_llama_cpp
@pytest.mark.parametrize("name", [*IMPORTS, "bpe", "bytes"])
def test_the_server_tokenizes_and_decodes_as_freetf_does(tmp_path, name):
    if name in IMPORTS:
        model, tokenizer = imported(name, tmp_path / "base")
    elif name == "bpe":
        model, tokenizer = from_scratch(embedding_rank=48, tie_embeddings=True)
    else:
        model, tokenizer = from_scratch(byte_tokenizer(), chat_template=PLAIN_TEMPLATE)
    lines = export(tmp_path, model, tokenizer, dtype="f32")
    assert "Checked in llama-server" in lines[1]
    controlled = name in ("qwen3", "smollm3")
    files = {"README.md", "model.gguf", "code-1.gguf"} | ({"code-0.gguf"} if controlled else set())
    assert {path.name for path in (tmp_path / "out").iterdir()} == files
    start = {"llama2": "<s> ", "mistral": " ", "bytes": "<|endoftext|>"}.get(name, "")
    assert (f"with {start!r}." in "".join(lines)) == bool(start)
    with printed_server(lines, tmp_path) as server:
        for text in TEXTS:
            found = server.ask("/tokenize", {"content": start + text, "add_special": True})["tokens"]
            assert found == PromptEncoder(model.config, tokenizer).encode(text)
        for code in [0] if controlled else [1, 0]:
            wanted = greedy(model, tokenizer, TEXTS[0], code=code)
            assert served_greedy(server, start + TEXTS[0], **choosing(code)) == wanted
            assert wanted != greedy(model, tokenizer, TEXTS[0], code=1 - code)
            if model.config.chat_template:
                wanted = greedy(model, tokenizer, CHAT, code=code)
                assert served_greedy(server, CHAT, **choosing(code)) == wanted


@needs_llama_cpp
def test_one_server_switches_codes_and_keeps_the_models_defaults(tmp_path):
    model, tokenizer = imported("llama3", tmp_path / "base", latent_bits=2, tie_embeddings=False)
    lines = export(tmp_path, model, tokenizer, "it's a, b: c", dtype="f32", strength=2.0)
    wanted = [greedy(model, tokenizer, CHAT, code=code, strength=2.0) for code in range(4)]
    assert len(set(wanted)) == 4
    with printed_server(lines, printed(lines, "cd")[1]) as server:
        for code in (0, 3, 0, 1, 2, 0):
            assert served_greedy(server, CHAT, **choosing(code)) == wanted[code]
            served_greedy(
                server, TEXTS[1], **choosing(3 - code)
            )  # which moves the last prompt out of its slot
        for code in (3, 0):
            assert served_greedy(server, CHAT, **choosing(code)) == wanted[code]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda k: served_greedy(server, CHAT, **choosing(k)), range(4))) == wanted
        request = json.loads(printed(lines, "curl")[-1]) | {"max_tokens": 12}
        hello = request.pop("messages")
        assert served_greedy(server, hello, **request) == greedy(
            model, tokenizer, hello, code=1, strength=2.0
        )

        answer = server.ask("/completion", {"prompt": "a", "n_predict": 1, "ignore_eos": True, "seed": 0})
    used = answer["generation_settings"]
    assert [used[key] for key in ("temperature", "top_p", "top_k", "min_p")] == pytest.approx(
        [0.6, 0.9, 0, 0]
    )
    assert used["samplers"].index("temperature") < used["samplers"].index("top_p")
    ends = {tokenizer.token_to_id(name) for name in ("</s>", "<|im_end|>")}
    assert {banned["token"] for banned in used["logit_bias"]} == ends


@needs_llama_cpp
def test_the_printed_command_runs_the_one_code(tmp_path):
    model, tokenizer = from_scratch()
    lines = export(tmp_path, model, tokenizer, "my model", code=1, dtype="f32")
    assert [path.name for path in (tmp_path / "my model").glob("*.gguf")] == ["model.gguf"]
    command = [*printed(lines, "llama-completion"), "-n", "12", "--temp", "0", "-t", "1", "--device", "none"]
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    assert output.stdout.strip() == "Hello" + greedy(model, tokenizer, "Hello", code=1)
    assert str(tmp_path) not in (tmp_path / "my model" / "README.md").read_text()


@pytest.mark.parametrize("dtype", [None, "bf16", "q8_0"])
def test_matrices_have_the_type_and_codes_keep_float32(tmp_path, either_check, dtype):
    export(tmp_path, *from_scratch(d_ff=40), dtype=dtype)
    types = {
        tensor.name: tensor.tensor_type.name for tensor in GGUFReader(tmp_path / "out/model.gguf").tensors
    }
    assert {kind for name, kind in types.items() if "bias" in name or "norm" in name} == {"F32"}
    assert {kind for name, kind in types.items() if "bias" not in name and "norm" not in name} == {
        (dtype or "f16").upper()
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"latent_bits": 0},
        {"latent_layer": 0},
        {"qk_norm": True},
        {"nope_layers": [3]},
        {"rope_scaling": LLAMA3},
    ],
)
def test_without_llama_cpp_the_files_are_read_back(tmp_path, no_llama_cpp, settings):
    lines = export(tmp_path, *from_scratch(**settings), dtype="f32")
    assert "reading the tensors back" in lines[1]
    assert "Not checked, since llama-server is not on the PATH" in lines[2]


def with_decoder(change):
    lay_out = gguf.lay_out
    return gguf, "lay_out", lambda decoder, *rest: lay_out(change(decoder), *rest)


def with_settings(**changes):
    add = gguf.add_settings
    return gguf, "add_settings", lambda writer, config: add(writer, replace(config, **changes))


FAULTS = {
    "block": with_decoder(lambda d: replace(d, block=d.block + 1)),
    "code": with_decoder(lambda d: replace(d, vectors=d.vectors.flip(0))),
    "permutation": (gguf.network, "_is_interleaved", lambda *_: False),
    "RoPE's base": with_settings(rope_theta=11000.0),
    "RoPE's scaling": with_settings(rope_scaling=None),
}


@pytest.mark.parametrize(
    ("fault", "either_check"),
    [
        *(pytest.param(fault, "served", marks=needs_llama_cpp) for fault in FAULTS),
        *((fault, "read back") for fault in ("block", "code")),
    ],
    indirect=["either_check"],
)
def test_a_fault_fails_even_where_rounding_hides_it(tmp_path, monkeypatch, either_check, fault):
    model, tokenizer = from_scratch(rope_scaling={"rope_type": "linear", "factor": 1.1})
    with torch.no_grad():
        model.head.weight *= 0.1  # so that no logit leaves the tolerance
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(UserError, match="a miniature with this model's settings"):
        export(tmp_path, model, tokenizer, dtype="q8_0")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_weights_beyond_16_bits_fail(tmp_path, either_check):
    model, tokenizer = from_scratch()
    with torch.no_grad():
        model.blocks[0].feed_forward.down.weight[0, 0] = 1e5
    with pytest.raises(UserError, match="f32"):
        export(tmp_path, model, tokenizer)
    assert not (tmp_path / "out").exists()


@needs_llama_cpp
def test_other_ids_fail(tmp_path, monkeypatch):
    read = gguf.read_vocabulary
    monkeypatch.setattr(gguf, "read_vocabulary", lambda d: replace(read(d), pre_tokenizer="smollm"))
    with pytest.raises(UserError, match="tokenizes a text otherwise"):
        export(tmp_path, *from_scratch())


def test_a_server_that_does_not_start_is_reported(tmp_path, no_llama_cpp):
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho unknown option\nexit 1\n")
    (tmp_path / "llama-server").chmod(0o755)
    with pytest.raises(UserError, match="did not start:\nunknown option"):
        export(tmp_path, *from_scratch())
    assert not (tmp_path / "out").exists()


def altered(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def word_level():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "settings", "reason"),
    [
        (word_level, {}, "WordLevel"),
        (lambda: altered(byte_level(), normalizer=normalizers.Lowercase()), {}, "has a normalizer"),
        (
            lambda: altered(byte_level(), pre_tokenizer=pre_tokenizers.ByteLevel()),
            {},
            "splits words otherwise",
        ),
        (lambda: byte_level("{1,2}"), {}, "splits words otherwise"),
        (lambda: altered(sentencepiece("first"), pre_tokenizer=pre_tokenizers.Whitespace()), {}, "neither"),
        (lambda: sentencepiece("always"), {"chat_template": UNEVEN}, "a space"),
        (byte_level, {"stop_ids": [1, 2, 3]}, "4 end markers"),
        (byte_level, {"qk_norm": True, "latent_layer": 1}, "before block 1"),
        (byte_level, {"qk_norm": True, "qkv_bias": True}, "biases"),
        (byte_level, {"qk_norm": True, "rope_scaling": LLAMA3}, "RoPE scaling"),
        (byte_level, {"nope_layers": [1]}, "every fourth"),
    ],
)
def test_what_llama_cpp_cannot_do_alike_is_refused(tmp_path, no_llama_cpp, tokenizer, settings, reason):
    with pytest.raises(UserError, match=reason):
        export(tmp_path, *from_scratch(tokenizer(), **settings))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
