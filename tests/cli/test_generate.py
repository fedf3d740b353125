"""Where `freetf generate` takes its prompts from, and what a terminal gets to see."""

import io
import json
import os
import re
import sys
import threading
from contextlib import ExitStack

import pytest
import torch

import freetf
from freetf.cli import generate
from freetf.cli.output import print_table
from freetf.cli.prompts import read_prompts
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.inference import batches
from freetf.inference.generation import Generator
from tests.cli.test_commands import call
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    model = tiny_model(vocab_size=257, eos_id=256, max_seq_len=64, chat_template=TEMPLATE).float()
    freetf.save(model, byte_tokenizer(), folder := tmp_path_factory.mktemp("generate") / "model")
    return folder


@pytest.fixture
def run(folder, capsys):
    def run(*flags):
        assert call("generate", folder, "--device=cpu", "--seed=0", "--max-new-tokens=4", *flags) == 0
        return capsys.readouterr()

    return run


@pytest.fixture
def pipe(monkeypatch):
    """Makes standard input a pipe that holds a text, and that may stay open."""
    with ExitStack() as stack:

        def pipe(text, closed=True):
            reading, writing = os.pipe()
            os.write(writing, text.encode())
            os.close(writing) if closed else stack.callback(os.close, writing)
            monkeypatch.setattr(sys, "stdin", stack.enter_context(os.fdopen(reading)))

        yield pipe


@pytest.fixture
def read(monkeypatch):
    """The prompts that reach the model, with $ for the end marker."""
    texts, complete = [], Generator.complete

    def spy(generator, prompts, *others):
        texts.extend(bytes(ord("$") if i == 256 else i for i in ids).decode() for ids in prompts)
        return complete(generator, prompts, *others)

    monkeypatch.setattr(Generator, "complete", spy)
    return texts


def rows(printed):
    return [
        {k: v for k, v in json.loads(line).items() if k != "log_probs"} for line in printed.out.splitlines()
    ]


def test_a_file_a_pipe_and_flags_give_the_same_samples_in_any_batches(run, pipe, tmp_path):
    expected = rows(run("--prompt=a ", "--prompt=é", "--prompt=a ", "--num-samples=2", "--json"))
    assert len({str(row["tokens"]) for row in expected}) == 6
    (tmp_path / "p.txt").write_text("a \r\n\r\né\r\na ", encoding="utf-16")
    assert rows(run("--prompts", tmp_path / "p.txt", "--num-samples=2", "--batch-size=1")) == expected
    pipe('{"prompt": "a "}\n"é"\n{"prompt": "a ", "id": 7}\n')
    piped = rows(run("--num-samples=2", "--batch-size=4"))
    assert piped == expected[:4] + [row | {"id": 7} for row in expected[4:]]


def test_saved_latents_follow_their_samples_across_batches(run, tmp_path):
    flags = "--prompt=a", "--num-samples=3", "--batch-size=2", "--json"
    first = rows(run(*flags, "--save-latents", tmp_path / "z.json"))
    assert rows(run(*flags, "--latent-seed=5", "--latents", tmp_path / "z.json")) == first


def test_standard_input_that_is_not_for_it_is_left_alone(run, pipe):
    document, prompted = run().out, run("--prompt=a")
    pipe("next\n", closed=False)
    assert run("--prompt=a") == prompted and sys.stdin.readline() == "next\n"
    pipe("")
    assert run().out == document == run("--prompt=").out


def test_without_a_prompt_a_pipe_is_read_to_its_end_however_late(run, read, monkeypatch):
    reading, writing = os.pipe()

    def write_late():
        os.write(writing, b"late\n")
        os.close(writing)

    with os.fdopen(reading) as file:
        monkeypatch.setattr(sys, "stdin", file)
        (timer := threading.Timer(1, write_late)).start()
        assert "Reading prompts from standard input" in run().err
        timer.join()
    assert read == ["late"]


def test_a_stop_text_ends_the_sample_before_it(run):
    (whole,) = rows(run("--prompt=a", "--json", "--max-new-tokens=30"))
    stop = next(char for char in whole["text"][3:] if char.isascii() and char.isalnum())
    assert (
        run("--prompt=a", "--max-new-tokens=30", "--stop", stop).out == f"a{whole['text'].split(stop)[0]}\n"
    )
    assert generate._parser().parse_args(["RUN", r"--stop=\n\\n\d"]).stop == ["\n\\n\\d"]


def test_a_chat_goes_through_the_template_and_prints_only_the_answer(run, read, pipe, folder):
    answer = run("--chat", "--prompt=hi").out
    pipe('{"messages": [{"role": "user", "content": "hi"}]}\n{"prompt": "yo", "system": "own"}\n')
    run("--system=be")
    turns = [{"role": "user", "content": "hi"}]
    assert freetf.generate(*freetf.load(folder), [turns], max_new_tokens=4, seed=0)[0].text + "\n" == answer
    assert read == ["u:hi$a:", "s:be$u:hi$a:", "s:own$u:yo$a:", "u:hi$a:"]


def test_a_row_is_read_as_training_reads_it(run, read, pipe, folder, tmp_path):
    model, tokenizer = freetf.load(folder)
    model.config.chat_template = "{{ mood }}{{ tools[0].name if tools }}" + TEMPLATE
    freetf.save(model, tokenizer, tmp_path / "model")
    user = {"from": "human", "value": "hi"}
    given = [
        {"conversations": [{"from": "system", "value": "b"}, user], "system": "a"},
        {"prompt": "hi", "system_prompt": "a"},
        {"messages": [user], "tools": '[{"name": "add"}]', "chat_template_kwargs": {"mood": "!"}},
        {"instruction": "hi", "history": [["x", "y"]]},
    ]
    pipe("\n".join(map(json.dumps, given)))
    assert call("generate", tmp_path / "model", "--prompts=-", "--max-new-tokens=1") == 0
    assert read == ["s:a\n\nb$u:hi$a:", "s:a$u:hi$a:", "!addu:hi$a:", "u:x$a:y$u:hi$a:"]
    freetf.generate(model, tokenizer, [[user]], max_new_tokens=1)
    assert read[-1] == "u:hi$a:"


def test_a_model_with_chat_prompts_answers_unless_it_is_to_continue(read, pipe, folder, tmp_path, capsys):
    model, tokenizer = freetf.load(folder)
    model.config.chat_prompts, model.config.bos_id = True, 256
    freetf.save(model, tokenizer, path := tmp_path / "model")
    pipe("typed\n")
    for flags in (
        "--prompt=hi",
        "--prompt=hi --raw",
        "--prompt=<|endoftext|>hi --parse-markers",
        "-i",
        "--raw",
    ):
        assert call("generate", path, "--max-new-tokens=1", *flags.split()) == 0
    assert read == ["u:hi$a:", "$hi", "$hi", "u:typed$a:", "$"]
    assert call("generate", path) == 1 and "give one with --prompt" in capsys.readouterr().err


def test_the_models_own_sampling_applies_where_no_flag_is_given(run, folder, tmp_path, capsys):
    model, tokenizer = freetf.load(folder)
    model.config.sampling = {"temperature": 3.0, "top_k": 2}
    freetf.save(model, tokenizer, tmp_path / "model")
    usual = "--device=cpu", "--seed=0", "--max-new-tokens=4", "--prompt=a", "--num-samples=3"
    for flags, plain in [("", "--temperature=3 --top-k=2"), ("--top-k=0", "--temperature=3")]:
        assert call("generate", tmp_path / "model", *usual, *flags.split()) == 0
        assert capsys.readouterr().out == run(*usual, *plain.split()).out != run(*usual).out


@pytest.mark.parametrize(
    "flags",
    ["--prompts FILE", "--prompts FILE --chat", "--prompt TEXT", "--prompt a --system TEXT", "-i",
     "-i --chat", "--prompt a --latents-from TEXT", "--prompt a --latents-from a --toward TEXT"],
)  # fmt: skip
def test_a_vast_prompt_is_refused_by_its_beginning(flags, folder, tmp_path, monkeypatch, capsys):
    given = {"TEXT": "ab " * 100_000, "FILE": tmp_path / "p.txt"}
    given["FILE"].write_text(given["TEXT"])
    monkeypatch.setattr(sys, "stdin", io.StringIO(given["TEXT"]))
    assert call("generate", folder, *(given.get(flag, flag) for flag in flags.split())) == 1
    assert re.search(r"has over 1,06\d tokens, and the model's context holds 64", capsys.readouterr().err)


def test_a_marker_in_a_prompt_is_text_unless_it_is_to_be_parsed(run, read):
    for flags in ([], ["--parse-markers"], ["--chat"]):
        run("--prompt=a<|endoftext|>", *flags)
    assert read == ["a<|endoftext|>", "a$", "u:a<|endoftext|>$a:"]


def test_a_model_of_transformers_is_run_and_scored_as_it_is(tmp_path, capsys):
    from tests.weights.test_pretrained import write

    original, ids = write(tmp_path / "llama"), torch.tensor([list(b"abc")])
    assert (
        call(
            "generate", tmp_path / "llama", "--prompt=abc", "--temperature=0", "--json", "--max-new-tokens=1"
        )
        == 0
    )
    assert rows(capsys.readouterr())[0]["tokens"] == [original(ids).logits[0, -1, :257].argmax().item()]
    (tmp_path / "a.txt").write_text("abc")
    keys = "data=files", f"data.path={tmp_path}/a.txt", f"output={tmp_path}/a.json"
    assert call("eval", tmp_path / "llama", *keys) == 0
    ids = torch.tensor([[end := original.config.eos_token_id, *b"abc", end]])
    assert json.loads((tmp_path / "a.json").read_text())["nll"] == pytest.approx(
        original(ids, labels=ids).loss.item(), abs=1e-4
    )


def test_an_interactive_chat_remembers_as_much_as_fits(run, read, pipe):
    pipe(f"one\n\ntwo\n{'x' * 45}\n/clear\nfour\n")
    printed = run("--system=be", "-i", "--json", "--max-new-tokens=1")
    first = rows(printed)[0]["text"]
    assert read[:2] == ["s:be$u:one$a:", f"s:be$u:one$a:{first}$u:two$a:"]
    assert read[2:] == [f"s:be$u:{'x' * 45}$a:", "s:be$u:four$a:"] and printed.err.count("forgets") == 1
    pipe("one\ntwo\n")
    assert run("-i").out == run("--prompt=one").out + run("--prompt=two").out


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"', "line 2 is not valid JSON"),
        ("a", '{"question": "a", "input": "b"}', "question"),
        ("a", '{"messages": [{"role": "me", "content": "a"}]}', "the role 'me'"),
        ("a.json", '[{"messages": [{"role": "assistant", "content": "a"}]}]', "row 1: .* nothing to answer"),
        ("a.jsonl", '{"prompt": 3}', "'prompt' holds '3'"),
        ("a.jsonl", "[" * 100_000, "nested"),
        ("a.csv", "prompt\na", "table"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_not_clear_is_refused(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=words):
        read_prompts(str(tmp_path / name))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("generate MODEL --num-samples 10000000", "--num-samples must be at most 100,000"),
        ("generate MODEL --prompt a --num-samples 100000", "lower --num-samples or --batch-size"),
        ("generate MODEL --prompts p.txt", "p.txt, line 2: the text has 65 tokens"),
        ("generate MODEL -i --num-samples 2", "interactive"),
        ("eval MODEL samples=10000000", "samples must be at most"),
        ("eval MODEL particles=100000 data=files data.path=p.txt", "lower batch_size or particles"),
        ("eval MODEL tasks=[a] repeats=10000000", "repeats must be at most"),
        ("eval MODEL chat=true", "apply to tasks"),
        pytest.param("eval MODEL seed=" + "[" * 2000 + "]" * 2000, "nested too deep", id="nested"),
        ("eval MODEL other", "name one model"),
        ("eval runs/seed=1", "runs/seed=1 does not exist"),
        ("train trainer.workers=100000", "trainer.workers must be at most"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_output(
    arguments, words, folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batches, "device_memory", lambda kind: 10**8)
    (tmp_path / "p.txt").write_text("a\n" + "b" * 65)
    assert call(*arguments.replace("MODEL", str(folder)).split()) == 1
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_is_shown_escapes_and_a_pipe_gets_the_text(run, folder, monkeypatch):
    text, escaped = "a\x1b]0;b\x07\x9b\r\tc", r"a\x1b]0;b\x07\x9b\r" + "\tc"
    assert run("--prompt", text).out.startswith(text)
    with monkeypatch.context() as patch:
        for name in ("stdout", "stderr"):
            patch.setattr(sys, name, Terminal())
        call("generate", folder, "--prompt", text, "--max-new-tokens=1")
        call("generate", f"runs/{text}")
        print_table("runs", ["name"], [[text]])
        out, err = sys.stdout.getvalue(), sys.stderr.getvalue()
    assert out.startswith(escaped) and out.count(escaped[:-2]) == 2 and escaped in err
    assert not {"\x07", "\x9b", "\r"} & set(out + err)
