"""The manual's links lead somewhere, its commands work, and the keys and Python names in it exist."""

import argparse
import ast
import io
import os
import re
import runpy
import shlex
import sys
from contextlib import chdir, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import yaml

from freetf.cli.main import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# The manual's runs/a, with a checkpoint at step 100.
TINY_RUN = """
data=files data.path=books/ data.tokenizer=bytes data.seq_len=128 model=free_tiny model.d_model=16
model.n_layers=2 model.n_heads=2 model.n_kv_heads=1 model.d_ff=32 optimizer=adamw train.steps=100
train.batch_size=1 train.sample_tokens=0 train.particles=0 trainer.accelerator=cpu logger=none run_dir=runs/a
"""
MODES = "model.latent_posterior=exact model.latent_bits=2 train.steps=2 run_dir=runs/m"


def blocks(page, language):
    return [text for found, text in FENCE.findall(page.read_text()) if found == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def shown_commands():
    scripts = [block for page in MANUAL for block in blocks(page, "bash")]
    scripts.append("\n".join(re.findall(r"^#   (.*)", (ROOT / "scripts/train.sbatch").read_text(), re.M)))
    lines = [line for script in scripts for line in script.replace("\\\n", " ").splitlines()]
    return list(dict.fromkeys(" ".join(line.split()) for line in lines))


def freetf(*words):
    """Runs the command in this process, and returns what it printed."""
    with (
        mock.patch.object(sys, "argv", ["freetf", *words]),
        Path(os.devnull).open() as nothing,
        mock.patch.object(sys, "stdin", nothing),
        redirect_stdout(io.StringIO()) as printed,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert not ended.value.code, f"freetf {shlex.join(words)} failed"
    return printed.getvalue()


class Parsed(BaseException):
    """Ends a program once argparse has accepted its arguments."""


def parse_only(program, words):
    def stop_after(name):
        parse = getattr(argparse.ArgumentParser, name)

        def parse_and_stop(*arguments):
            raise Parsed(parse(*arguments))

        return mock.patch.object(argparse.ArgumentParser, name, parse_and_stop)

    with (
        mock.patch.object(sys, "argv", words),
        stop_after("parse_args"),
        stop_after("parse_intermixed_args"),
        pytest.raises(Parsed),
    ):
        program()


def dry_run(words):
    if "--multirun" in words:
        words = [word.split(",")[0] for word in words if not word.startswith(("--multirun", "hydra"))]
    if re.search("^ *init_from: [^n]", freetf("train", "--help", *words), re.MULTILINE):
        words = [*words, "init_from=llama"]  # in place of the hub's model
    freetf("train", *words, "dry_run=true")


def overrides(words):
    """The KEY=VALUE among a command's flags, those of `--variant "NAME:KEY=VALUE ..."` included."""
    return re.findall(r"[\w.]+=\S+", " ".join(words))


def check_freetf(command, *words):
    if command in ("train", "prepare"):  # they take the same keys
        dry_run(words)
    elif command in ("compare", "study", "reproduce", "report"):
        parse_only(main, ["freetf", command, *words])
        dry_run(overrides(words))
    elif command == "eval" and any(word.startswith(("tasks=", "trainer.devices=")) for word in words):
        freetf(command, *words, "--help")  # this reads the settings too
    else:
        freetf(command, *words)


def check_make(target, *variables):
    assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    arguments = [word for variable in variables for word in variable.removeprefix("ARGS=").split()]
    if target == "train":
        dry_run(arguments)
    else:
        assert all((ROOT / path).exists() for path in arguments)


def check_python(*words):
    if words[0] == "-m":
        parse_only(lambda: runpy.run_module(words[1], run_name="__main__"), [*words[1:]])
    else:
        parse_only(lambda: runpy.run_path(str(ROOT / words[0]), run_name="__main__"), [*words])
    dry_run(overrides(words))


def check_launcher(launcher, *words):
    assert any(word.startswith("experiment=") for word in words), "the default run is too small for a cluster"
    if launcher == "torchrun":
        from torch.distributed.run import parse_args

        parse_args(words)
    if launcher == "sbatch":
        dry_run(words[words.index("scripts/train.sbatch") + 1 :])
    else:
        check_freetf(*words[words.index("freetf") + 1 :])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the files and runs that the manual's commands name."""
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("project")
    text = " ".join(str(number**2) for number in range(1000))
    files = {"books/squares.txt": text, "test.txt": text[:300], "questions.jsonl": ""}
    files["other.jsonl"] = '{"prompt": "2", "completion": "4"}\n'
    files["dev.csv"] = "mr,ref\n2,four\n2,4\n3,nine\n"
    for page in MANUAL:
        files |= {block.split()[1]: block for block in blocks(page, "yaml")}  # the first line names the file
        files["questions.jsonl"] += "".join(blocks(page, "json"))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    with chdir(folder), mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")):
        freetf("train", *TINY_RUN.split())
        freetf("train", *TINY_RUN.split(), *MODES.split())
    (folder / "runs/guide").symlink_to("m")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=320, **sizes)).save_pretrained(folder / "llama")
    (folder / "llama/tokenizer.json").symlink_to(folder / "runs/a/model/tokenizer.json")
    return folder


@pytest.mark.parametrize("line", shown_commands())
def test_a_shown_command_works(line, project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    program, *words = shlex.split(line.replace("$RUN", "runs/a").split(" > ")[0], comments=True)
    if program in ("srun", "sbatch", "torchrun"):
        check_launcher(program, *words)
    elif program not in ("source", "pip"):
        {"freetf": check_freetf, "make": check_make, "python": check_python}[program](*words)


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_block_names_its_language():
    """A block without one would go unchecked."""
    languages = {language for page in MANUAL for language, _ in FENCE.findall(page.read_text())}
    assert languages <= {"bash", "python", "yaml", "json", "text"}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_python_blocks_compile_and_their_freetf_names_exist(page):
    for block in blocks(page, "python"):
        for node in ast.walk(ast.parse(block)):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            for name in names:
                if re.fullmatch(r"freetf(\.\w+)+", name):
                    resolve_name(name)


def test_the_names_in_the_text_exist():
    text = "\n".join(map(prose, MANUAL))
    for name in re.findall(r"`(freetf(?:\.\w+)+)", text):
        resolve_name(name)
    for module, names in re.findall(r"^\| `(freetf[\w.]*)` \| (.*) \|$", text, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", names):
            resolve_name(f"{module}:{name}")
    assert [name for name in re.findall(r"\bbenchmarks\.\w+", text) if not find_spec(name)] == []


def test_the_keys_in_the_text_exist():
    sections = "model|data|train|optimizer|trainer|logger|tasks"
    listing = re.findall(rf"^(?:{sections}):\n(?:  .*\n)+", freetf("train", "--help"), re.MULTILINE)
    keys = {f"{name}.{key}" for name, section in yaml.safe_load("".join(listing)).items() for key in section}
    named = re.findall(rf"[` ]((?:{sections})\.\w+)[`= ]", "\n".join(map(prose, MANUAL)))
    not_keys = {"model.head", "model.blocks", "model.safetensors", "model.gguf", "trainer.test"}
    assert set(named) - keys - not_keys == set()
