"""`freetf generate` with a model that has modes."""

import io
import json
import sys

import pytest
import torch

import freetf
from freetf.data.tokenizer import byte_tokenizer
from freetf.inference.steering import save_latents
from tests.cli.test_commands import call
from tests.cli.test_generate import TEMPLATE, Terminal
from tests.tiny import modes_model, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("codes")
    modes = modes_model(chat_template=TEMPLATE, sampling={"temperature": 2.0})
    others = {f"bits{bits}": tiny_model(vocab_size=257, latent_bits=bits) for bits in (0, 6)}
    for name, model in ({"modes": modes} | others).items():
        freetf.save(model.float(), byte_tokenizer(), folder / name)
    save_latents(folder / "z.json", [[0, 1]])
    (folder / "rows.jsonl").write_text('{"prompt": "a", "code": 3}\n{"prompt": "b", "code": "print()"}')
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(flags, typed=None):
        monkeypatch.setattr(sys, "stdin", typed or io.StringIO())
        usual = "--device=cpu", "--seed=0", "--max-new-tokens=4"
        assert call("generate", folder / "modes", *usual, *flags.split()) == 0
        return capsys.readouterr()

    return run


def samples(printed, fields=("code", "text")):
    return [tuple(json.loads(line)[name] for name in fields) for line in printed.out.splitlines()]


def expected(folder, prompts, **options):
    found = freetf.generate(*freetf.load(folder / "modes"), prompts, max_new_tokens=4, seed=0, **options)
    return [(sample.code, sample.text) for sample in found]


def test_each_code_answers_each_prompt_greedily_unless_asked_to_sample(run, folder):
    prompts, codes = list("aaaabbbb"), [0, 1, 2, 3] * 2
    greedy = expected(folder, prompts, code=codes, temperature=0)
    assert samples(run(f"--prompts {folder}/rows.jsonl --each-code --batch-size=3")) == greedy
    printed = "".join(f"--- {code + 1}: code {code} ---\na{text}\n" for code, text in greedy[:4])
    assert run("--prompt=a --each-code").out == printed
    hot = expected(folder, ["a"] * 8, code=sorted(codes), temperature=3, strength=0.5)
    assert samples(run("--prompt=a --each-code --num-samples=2 --temperature=3 --strength=.5 --json")) == hot


def test_a_sample_has_the_code_of_the_flag_or_of_its_row_or_a_drawn_one(run, folder, tmp_path):
    drawn = expected(folder, ["a"] * 12)
    assert len({code for code, _ in drawn}) > 1
    assert samples(run("--prompt=a --num-samples=12 --batch-size=5 --json")) == drawn
    assert samples(run(f"--prompts {folder}/rows.jsonl --code=0")) == expected(folder, ["a", "b"], code=0)
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "code": 3}\n{"prompt": "b", "code": null}')
    assert samples(run(f"--prompts {tmp_path}/p.jsonl")) == expected(folder, ["a", "b"], code=[3, None])


def test_without_modes_a_rows_code_is_only_repeated(folder, capsys):
    assert call("generate", folder / "bits6", "--prompts", folder / "rows.jsonl", "--max-new-tokens=1") == 0
    assert samples(capsys.readouterr(), ["code"]) == [(3,), ("print()",)]


def test_a_conversation_keeps_its_code_until_another_is_chosen(run):
    def codes(flags, lines):
        return [code for code, _ in samples(run(f"-i --json {flags}", io.StringIO("\n".join(lines))))]

    found = codes("--chat", ["a", "b", "c", "/clear"] * 8)
    assert found[0::3] == found[1::3] == found[2::3] and len(set(found)) > 1
    assert codes("--chat --code=3", ["a", "/code 0", "b", "c", "/clear", "d"]) == [3, 0, 0, 0]
    found = codes("", [*"abcdefgh", " /code  3 ", "a", "b"])
    assert len(set(found[:8])) > 1 and found[8:] == [3, 3]


def test_each_code_answers_each_typed_line_by_itself(run, folder):
    chats = [[{"role": "user", "content": text}] for text in "aaaabbbb"]
    printed = run("--chat --each-code --json", Terminal("a\nb\n"))  # as training suggests it
    found = [json.loads(line.lstrip("> ")) for line in printed.out.splitlines() if line.strip("> ")]
    greedy = expected(folder, chats, code=[0, 1, 2, 3] * 2, temperature=0)
    assert [(sample["code"], sample["text"]) for sample in found] == greedy


def test_a_terminal_survives_a_wrong_code_and_is_told_the_one_in_force(run):
    printed = run("--chat --json", Terminal("/code\n/code 2\n/code 4\n/code two\n/code\nhi\n"))
    for words in ("/code K chooses", "draws a code", "no code 4", "no code 'two'", "Code 2."):
        assert words in printed.err
    assert json.loads(printed.out.lstrip("> "))["code"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("modes --code=4", "from 0 to 3"),
        ("modes --code=0 --each-code", "give one of them"),
        ("modes --each-code -i", "leave that out to use /code"),
        ("modes --strength=inf", "finite"),
        ("modes --strength=1e300", "within"),
        ("modes --prompts rows.jsonl", "rows.jsonl, line 2: there is no code 'print()'"),
        *(
            (f"modes {flags}", "use --code")
            for flags in (
                "--latents z.json", "--save-latents new.json", "--latents-from=", "--latent-seed=0",
                "--share-latents", "--prior-prompt", "--pin 0=1", "--posterior-mode",
            )
        ),
        *(
            (f"bits{bits} {flags}", "latent_posterior=exact")
            for bits in (0, 6)
            for flags in ("--code=0", "--each-code", "--strength=1", "--chat -i")
        ),
    ],
)  # fmt: skip
def test_what_does_not_apply_is_refused(arguments, words, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "stdin", io.StringIO("/code 0\n"))
    assert call("generate", *arguments.split()) == 1
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out
