import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import freetf
from freetf.cli import generate as command
from freetf.errors import UserError
from freetf.inference.steering import (
    Steering,
    encode_latents,
    interpolate_latents,
    load_latents,
    save_latents,
)
from freetf.model.latent import pack_bits, unpack_bits
from tests.inference.test_generation import PROMPTS, TOKENIZER, run
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[2]


@pytest.fixture
def model():
    return tiny_model(vocab_size=257, max_seq_len=48, eos_id=256)


@pytest.fixture
def folder(model, tmp_path):
    freetf.save(model.float(), TOKENIZER, tmp_path / "model")
    return str(tmp_path / "model")


def codes(model, prompts="abc", **steering):
    return [done.codes for done in run(model, prompts, max_new_tokens=6, steering=Steering(**steering))]


def test_the_mode_is_each_bits_likelier_value(model):
    mode = pack_bits(model(torch.tensor([list(b"hello")])).bit_logits[0] > 0).tolist()
    assert [encode_latents(model, TOKENIZER, "hello", seed, mode=True) for seed in (0, 1)] == [mode, mode]
    drawn, likeliest = codes(model, PROMPTS)[1], codes(model, PROMPTS, mode=True)[1]
    assert likeliest == mode + drawn[5:] != drawn
    assert codes(model, mode=True, prior_prompt=True) == codes(model, prior_prompt=True)


def test_latents_go_after_prompts_of_any_length(model):
    placed = codes(model, PROMPTS, codes=[[7, 8, 9]], after_prompt=True)
    for prompt, free, found in zip(PROMPTS, codes(model, PROMPTS), placed, strict=True):
        assert found == [*free[: len(prompt)], 7, 8, 9, *free[len(prompt) + 3 :]]
    assert codes(model, codes=[range(60)], after_prompt=True)[0][3:] == [0, 1, 2, 3, 4]


def test_open_positions_and_bits_are_drawn_as_usual(model):
    (free,) = codes(model)
    assert codes(model, codes=[[None, 5, None, None, 9]]) == [[free[0], 5, *free[2:4], 9, *free[5:]]]
    assert codes(model, codes=[[None]]) == codes(model, codes=[[1, 2]], keep_bits=[]) == [free]
    (found,) = codes(model, codes=[[0b101001] * 8], keep_bits=[0, 1, 5], pins={5: 0})
    assert found == [code & 0b011100 | 1 for code in free]


def test_an_interpolation_moves_each_bit_once():
    first, second = torch.randint(2**16, (2, 200)).tolist()
    path = torch.tensor([interpolate_latents(first, second, weight / 4) for weight in range(5)])
    assert path[0].tolist() == first and path[-1].tolist() == second
    moved = unpack_bits(path ^ path[0], 16)
    assert (moved.diff(dim=0) >= 0).all()
    assert (moved.sum((1, 2)) / moved[-1].sum()).tolist() == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.04)
    assert interpolate_latents(first, second, 0.5, seed=1) != path[2].tolist()
    assert [interpolate_latents([1], [2, 3], weight) for weight in (0, 1)] == [[1, None], [2, 3]]
    with pytest.raises(UserError, match="from 0 to 1"):
        interpolate_latents(first, second, float("nan"))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda rows: [list(torch.tensor(rows[0]))]])
def test_whole_floats_are_codes(model, form, tmp_path):
    assert codes(model, codes=form([[3.0, 60.0]]))[0][:2] == [3, 60]
    save_latents(tmp_path / "z.json", form([[3.0, 60.0]]))
    assert json.dumps(load_latents(tmp_path / "z.json")) == "[[3, 60]]"


@pytest.mark.parametrize(
    ("steering", "words"),
    [
        ({"codes": [[1.5]]}, "1.5.*whole number"),
        ({"codes": [[float("nan")]]}, "whole number"),
        ({"codes": [["3"]]}, "whole number"),
        ({"codes": [1, 2]}, "where a list belongs"),
        ({"codes": [None]}, "where a list belongs"),
        ({"codes": [[1]], "keep_bits": [6]}, "0 to 5"),
        ({"codes": [[1]], "keep_bits": 3}, "list of bit numbers"),
        ({"pins": {0.5: 1}}, "cannot pin"),
        ({"after_prompt": True}, "give codes"),
    ],
)
def test_bad_latents_get_a_clear_error(model, steering, words):
    with pytest.raises(UserError, match=words):
        codes(model, **steering)


def test_the_model_refuses_float_codes(model):
    with pytest.raises(UserError, match="integers"):
        model(torch.tensor([[1]]), codes=torch.tensor([[1.0]]))


@pytest.mark.parametrize(
    ("version", "row", "saved_as"),
    [(1, [11, 1, 7, 10, 3, 12, 7, 6], 2), (2, [11, None, None, 10, 3], 2), (3, [5, 11, None, 10], 3)],
)
def test_a_stored_file_replays_on_the_positions_that_it_was_saved_for(
    version, row, saved_as, model, tmp_path, capsys
):
    model.config.bos_id = model.config.eos_id
    freetf.save(model.float(), TOKENIZER, tmp_path / "model")
    stored, again = ROOT / f"tests/fixtures/latents_v{version}.json", tmp_path / "z.json"
    assert load_latents(stored) == [row]

    def replay(prompt, codes):
        steering = Steering(codes=codes)
        return freetf.generate(model, TOKENIZER, [prompt], max_new_tokens=9, seed=0, steering=steering)[0]

    expected = replay([256, *b"ab"] if version == 3 else [*b"ab"], [row])
    assert replay("ab", load_latents(stored)[:1]) == expected
    assert replay("ab", [interpolate_latents(*load_latents(stored) * 2, 0.5)]) == expected
    flags = (
        f"--prompt=ab --seed=0 --max-new-tokens=9 --json --device=cpu --keep-positions=0-9 --latents={stored}"
    )
    assert command.run([str(tmp_path / "model"), *flags.split(), f"--save-latents={again}"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens
    assert json.loads(again.read_text()) == {"format_version": saved_as, "codes": [expected.codes]}
    assert replay("ab", load_latents(again)) == expected


def test_log_probabilities_equal_a_full_pass(model):
    model.config.eos_id = run(model, temperature=0.7, top_k=20)[1].tokens[4]
    samples = run(model, temperature=0.7, top_k=20, stop_at_eos=True)
    assert {done.finish for done in samples} == {"eos", "length"}
    for prompt, done in zip(PROMPTS, samples, strict=True):
        ids = torch.tensor(
            [[*prompt.encode(), *done.tokens, *[model.config.eos_id] * (done.finish == "eos")]]
        )
        ce = model(ids[:, :-1], ids[:, 1:], codes=torch.tensor([done.codes])).ce
        assert done.log_probs == pytest.approx((-ce[0, len(prompt) - 1 :]).tolist())


def test_the_flags_do_what_python_does(model, folder, capsys):
    flags = "--prompt=abc --seed=0 --max-new-tokens=6 --ignore-eos --json --device=cpu --posterior-mode"
    flags += " --latents-from=hello --toward=world --mix=0.7 --after-prompt"
    flags += " --keep-bits=0-2,5 --keep-positions=0,2-3"
    assert command.run([folder, *flags.split()]) == 0
    a, _, b, c, _ = interpolate_latents(
        *(encode_latents(model, TOKENIZER, text, mode=True) for text in ("hello", "world")), 0.7
    )
    found = json.loads(capsys.readouterr().out)
    expected = codes(model, codes=[[a, None, b, c]], after_prompt=True, keep_bits=[0, 1, 2, 5], mode=True)
    assert [found["codes"]] == expected and len(found["log_probs"]) == 6


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--after-prompt", "add --latents"),
        ("--toward=", "add --latents"),
        ("--latents-from=a --mix=0", "--toward"),
        ("--latents-from=a --toward=b --mix=2", "from 0 to 1"),
        ("--latents-from=a --keep-bits=3-1", "ranges"),
        ("--latents-from=a --keep-bits=0-99999999999", "keep bit 6"),
    ],
)
def test_bad_flags(folder, flags, words):
    with pytest.raises(UserError, match=words):
        command.run([folder, *flags.split()])


def test_the_best_of_n_example_picks_the_likeliest(model, folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["best_of_n.py", folder, "abc", "4"])
    runpy.run_path(str(ROOT / "examples/best_of_n.py"), run_name="__main__")
    samples = freetf.generate(model, TOKENIZER, ["abc"] * 4, max_new_tokens=40, temperature=0, seed=0)
    best = max(samples, key=lambda sample: np.mean(sample.log_probs))
    assert len({sample.text for sample in samples}) > 1
    assert capsys.readouterr().out.endswith(f"The best:\nabc{best.text}\n")
