"""Scoring, generation, steering and transformers under each of the latent's designs."""

import math
from collections import Counter
from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, models

import freetf
from freetf.inference.continuations import ContinuationScorer
from freetf.inference.diagnostics import describe_bits, latent_reach, redraw_one_latent, token_gains
from freetf.inference.likelihood import WindowScorer
from freetf.inference.particles import particle_filter
from freetf.inference.steering import Steering
from freetf.io import read_json
from freetf.model.positions import settled_positions
from tests.designs import DESIGNS, designed_model, enumerated, span_starts

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("design", DESIGNS, ids=str)]
LETTERS = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
IDS = torch.tensor([[0, 2, 1, 1, 0, 2]])
TOKENS, TARGETS = IDS[:, :-1], IDS[:, 1:]


def test_the_bounds_close_in_on_the_enumerated_likelihood(design):
    model, rows = designed_model(**design), 256
    truth = -enumerated(model, TOKENS, TARGETS)
    batch = {"tokens": TOKENS.expand(rows, -1), "targets": TARGETS.expand(rows, -1)}
    with torch.no_grad():
        sums = WindowScorer(model, batch_size=4 * rows, samples=256, particles=16).score(batch, range(rows))
    sums["prior_pf"] = particle_filter(model, **batch, particles=16, proposal="prior").sum(1)
    assert sums["nll"].mean() > truth + 0.05
    for name in ("iw_nll", "pf_nll", "prior_pf"):  # each is unbiased for the probability
        ratios = (truth - sums[name]).exp()
        error = ratios.std() / math.sqrt(rows)
        assert abs(ratios.mean() - 1) < 4 * error < 0.25, name


def test_the_filter_scores_packed_and_padded_rows_as_their_documents(design):
    model, rows = designed_model(**design), 256
    ids = torch.tensor([[0, 0, 2, 1, 1, 0, 2, 1]]).expand(rows, -1)
    mask, documents = (torch.tensor([x]).expand(rows, -1) for x in ([0, 1, 1, 1, 1, 1, 1], [0] * 4 + [1] * 3))
    costs = particle_filter(model, ids[:, :-1], ids[:, 1:], mask=mask, documents=documents).sum(1)
    truth = sum(enumerated(model, ids[:1, a:b], ids[:1, a + 1 : b + 1]) for a, b in ((1, 4), (4, 7)))
    ratios = (-truth - costs).exp()
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / math.sqrt(rows) < 0.25


def continued(model, prompt, continuation):
    """The exact probability. The encoder draws the prompt's finished spans, and the prior the rest."""
    ids = torch.tensor([[*prompt, *continuation]])
    own = settled_positions(model.config.latent_span, len(prompt))
    logits = model(ids[:, :-1], draw_from="prior").bit_logits.detach()
    logits[:, :own] = model(ids[:, : len(prompt)]).bit_logits[:, :own].detach()
    targets = torch.tensor([[-100] * (len(prompt) - 1) + list(continuation)])
    return math.exp(enumerated(model, ids[:, :-1], targets, logits))


def test_samples_and_continuations_have_the_enumerated_probabilities(design):
    model, prompts, count = designed_model(**design), [[0, 2, 1], [1]], 3000
    found = freetf.generate(model, LETTERS, prompts * count, max_new_tokens=2, seed=0)
    for row, prompt in enumerate(prompts):
        seen = Counter(tuple(completion.tokens) for completion in found[row::2])
        for ids in product(range(3), repeat=2):
            p = continued(model, prompt, ids)
            assert abs(seen[ids] / count - p) < 4 * math.sqrt(p * (1 - p) / count) + 1e-3
    pairs = [(prompt, [2, 0, 1]) for prompt in prompts]
    for option in ("draws", "particles"):
        for pair, score in zip(pairs, ContinuationScorer(model, **{option: 4000}).scores(pairs), strict=True):
            assert math.exp(score.log_probability) == pytest.approx(continued(model, *pair), rel=0.1)


def test_generation_reports_and_obeys_its_latents(design):
    model, prompts = designed_model(**design), [[0, 2, 1, 1], [1]] * 4

    def complete(seed, **steering):
        options = {"max_new_tokens": 6, "temperature": 0, "steering": Steering(**steering)}
        return freetf.generate(model, LETTERS, prompts, seed=seed, **options)

    found = complete(0)
    assert complete(1) != found == complete(1, codes=[completion.codes for completion in found])
    for prompt, completion in zip(prompts, found, strict=True):
        codes = completion.codes
        assert codes == [codes[start] for start in span_starts(model, len(codes))]
        logits = model(torch.tensor([prompt + completion.tokens[:-1]]), codes=torch.tensor([codes])).logits
        assert logits[0, len(prompt) - 1 :].argmax(1).tolist() == completion.tokens
    assert all(code & 2 for completion in complete(0, pins={1: 1}) for code in completion.codes)
    for prompt, old, new in zip(prompts, found, complete(0, codes=[[3] * 9], after_prompt=True), strict=True):
        own = settled_positions(model.config.latent_span, len(prompt))
        assert new.codes == old.codes[:own] + [3] * (len(new.codes) - own)
    assert len({completion.codes[-1] for completion in complete(0, mode=True)}) > 1


def test_the_diagnostics_redraw_whole_spans(design):
    model, seen = designed_model(**design), []
    inputs = {"tokens": TOKENS, "targets": TARGETS}
    out = model(**inputs)
    with model.register_forward_hook(lambda model, args, result: seen.append(result.codes)):
        _, counted = redraw_one_latent(model, inputs, out, torch.rand(32, 5, 3))
    starts = torch.tensor(span_starts(model, 5))
    assert torch.equal(seen[0], seen[0][:, starts]) and (seen[0] != out.codes).any()
    for changed, targets in zip(seen[0] != out.codes, counted.sum(1), strict=True):
        assert set(starts[changed].tolist()) <= {5 - int(targets)}  # distances count from that span's start
    assert latent_reach(model, LETTERS, "abcabbca").rise[0] is not None
    assert len(describe_bits(model, LETTERS, "abcabbca")) == 2
    assert len(token_gains(model, LETTERS, "abcabbca")[0]) == 8


def test_transformers_opens_the_folder_and_its_cache_follows_the_beams(design, tmp_path):
    import transformers

    import freetf.hf

    model = designed_model(**design).float()
    freetf.save(model, LETTERS, tmp_path)
    assert read_json(tmp_path / "config.json")["format_version"] == 4
    assert freetf.load(tmp_path)[0].config == model.config
    wrapped = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = torch.randint(3, (8, 4))
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]] * 4)

    def generated(**options):
        torch.manual_seed(1)
        return wrapped.generate(ids, attention_mask=mask, max_new_tokens=8, pad_token_id=0, **options)

    for beams in (1, 3):
        assert torch.equal(generated(num_beams=beams), generated(num_beams=beams, use_cache=False))
    torch.manual_seed(2)
    loss = wrapped(IDS, labels=IDS).loss
    torch.manual_seed(2)
    out = model(IDS, torch.nn.functional.pad(TARGETS, (0, 1), value=-100))
    torch.testing.assert_close(loss, (out.ce + out.kl).sum() / 5)
