import itertools
import math

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from freetf import FreeTransformer, FreeTransformerConfig, from_pretrained
from freetf.data.tokenizer import byte_tokenizer, train_bpe
from freetf.errors import UserError
from tests.tiny import tiny_model

pytest.importorskip("lm_eval")
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from freetf.inference.continuations import ContinuationScorer
from freetf.inference.harness import HarnessModel

pytestmark = pytest.mark.slow

TEXT = "the cat sat on the mat, and then the other cat sat there too. "
END = "<|endoftext|>"


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def build(tokenizer, **settings):
    sizes = {"d_model": 32, "n_layers": 2, "n_heads": 2, "d_ff": 32, "max_seq_len": 32, "latent_bits": 4}
    config = FreeTransformerConfig(vocab_size=tokenizer.get_vocab_size(), **sizes | {"eos_id": 0} | settings)
    return FreeTransformer(config).eval()


@pytest.fixture(scope="module", params=["no marker", "start marker"])
def backends(request, tmp_path_factory):
    """Our adapter and the harness's own, over one random Llama."""
    torch.manual_seed(0)
    folder, tokenizer, start = tmp_path_factory.mktemp("llama"), train_bpe([TEXT], 275), END
    if request.param == "start marker":
        tokenizer.add_special_tokens([start := "<s>"])
        special = [(start, tokenizer.token_to_id(start))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=special)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        max_position_embeddings=24,
        initializer_range=0.3,
        eos_token_id=0,
        **sizes,
    )
    original = transformers.LlamaForCausalLM(config).eval()
    original.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=start, eos_token=END)
    # Its logits cache misaligns requests that split one text at different places.
    return folder, HFLM(original, tokenizer=wrapped, batch_size=2, device="cpu", logits_cache=False)


def test_scores_equal_the_hf_backends(backends):
    folder, theirs = backends
    ours = HarnessModel(*from_pretrained(folder, latent_bits=4), draws=2, batch_size=2)
    asked = requests(
        ("the cat", " sat"),
        ("the cat", " sat on the mat"),
        ("the cat \n", "there"),
        ("", "the mat"),
        ("", f"{END}the mat"),
        ("<s>the", " cat"),
        (f"a{END}the", " cat"),
        (TEXT * 3 + "the", " other cat"),
    )
    (got, greedy), (expected, flags) = (zip(*lm.loglikelihood(asked), strict=True) for lm in (ours, theirs))
    assert got == pytest.approx(expected, abs=1e-4)
    assert greedy == flags


def test_rolling_is_exact_for_the_baseline_and_charges_the_kl_otherwise(backends):
    folder, theirs = backends
    asked = requests(("the cat",), (TEXT * 3,))
    exact = theirs.loglikelihood_rolling(asked)
    baseline = HarnessModel(*from_pretrained(folder, latent_bits=0))
    assert baseline.loglikelihood_rolling(asked) == pytest.approx(exact, abs=1e-3)

    # Behind the closed gate, four bits that are always on change nothing and cost 4 ln 2 a position.
    model, tokenizer = from_pretrained(folder, latent_bits=4)
    torch.nn.init.constant_(model.mapper.logit_projection.bias, 50)
    short, long = (len(tokenizer.encode(request.args[0])) for request in asked)
    charged = [exact[0] - short * math.log(16), exact[1] - math.ceil(long / 24) * 24 * math.log(16)]
    bounds = HarnessModel(model, tokenizer, draws=2).loglikelihood_rolling(asked)
    assert bounds == pytest.approx(charged, abs=1e-2)


def test_particles_answer_both_kinds_of_likelihood_request():
    tokenizer = byte_tokenizer()
    model, text = build(tokenizer, eos_id=256), "the cat sat"
    torch.nn.init.normal_(model.table.weight, std=3)
    adapter = HarnessModel(model, tokenizer, particles=4)
    scorer, pairs = ContinuationScorer(model, particles=4), [([256], tokenizer.encode(text).ids)]
    assert adapter.loglikelihood(requests(("", text))) == scorer.scores(pairs)
    assert adapter.loglikelihood_rolling(requests((text,))) == scorer.bounds(pairs)


def test_generations_equal_the_hf_backends(backends):
    folder, theirs = backends
    ours = HarnessModel(*from_pretrained(folder, latent_bits=4), batch_size=2)
    options = {"until": ["never"], "max_gen_toks": 8}
    asked = requests(("the cat", options), (TEXT * 3, options), ("on", options | {"max_gen_toks": 3}))
    texts = ours.generate_until(asked)
    assert texts == theirs.generate_until(asked) and all(texts)
    stopped = requests(("the cat", options | {"until": texts[0][-2:]}))
    assert ours.generate_until(stopped) == [texts[0].partition(texts[0][-2:])[0]]


def test_repeats_differ_and_batching_changes_nothing(caplog):
    tokenizer = byte_tokenizer()
    model = build(tokenizer, eos_id=256)
    options = {"do_sample": True, "temperature": 1.0, "max_gen_toks": 1024, "num_beams": 2}
    asked = requests(*[(prompt, options) for prompt in ("ab", "ab", "", TEXT, "ab")])
    texts = HarnessModel(model, tokenizer, batch_size=1).generate_until(asked)
    assert len(set(texts)) == 5
    assert caplog.text.count("num_beams") == 1
    assert HarnessModel(model, tokenizer, batch_size=4).generate_until(asked) == texts
    assert HarnessModel(model, tokenizer, seed=1).generate_until(asked) != texts


def test_a_token_that_spans_the_join_leaves_nothing_unscored():
    tokenizer = train_bpe([TEXT], 280)
    model = build(tokenizer)
    assert len(tokenizer.encode("the")) == 1
    texts = [("th", "e"), ("th", "e cat"), (" ", "cat")]
    scores = HarnessModel(model, tokenizer, draws=1).loglikelihood(requests(*texts, ("the", "")))
    pairs = [(tokenizer.encode("th").ids, tokenizer.encode(rest).ids) for rest in ("e", "e cat")]
    expected = ContinuationScorer(model).scores([*pairs, ([0], tokenizer.encode(" cat").ids)])
    assert scores == [*expected, (0, True)]
    assert all(-math.inf < value < 0 for value, _ in scores[:3])


def test_a_tokenizer_that_adds_spaces_and_an_end_marker_scores_only_the_text():
    vocab = {token: i for i, token in enumerate(["</s>", "▁a", "▁th", "▁the", "▁e"])}
    tokenizer = Tokenizer(models.WordLevel(vocab))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    adapter = HarnessModel(model := build(tokenizer), tokenizer, draws=1)
    scores = adapter.loglikelihood(requests(("a th", "e"), ("th", "e")))
    assert scores == ContinuationScorer(model).scores([([1], [3]), ([0], [3])])
    with pytest.raises(UserError, match="cannot encode"):
        adapter.loglikelihood(requests(("a", " zebra")))


def enumerated(model, ids):
    """log p(ids[1:]) under the prior, as a sum over every sequence of latents."""
    codes = torch.tensor([*itertools.product(range(2**model.config.latent_bits), repeat=len(ids) - 1)])
    tokens = torch.tensor([ids]).expand(len(codes), -1)
    with torch.no_grad():
        totals = -model(tokens[:, :-1], tokens[:, 1:], codes=codes).ce.sum(1)
    return totals.logsumexp(0).item() - math.log(len(codes))


@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling"])
def test_by_default_a_latent_model_gets_nearly_its_true_likelihood(kind):
    torch.manual_seed(0)
    model = tiny_model(vocab_size=257, latent_bits=2, latent_residual=True, eos_id=256, bos_id=256).eval()
    torch.nn.init.zeros_(model.mapper.logit_projection.weight)  # so the first latent, too, is the prior's
    torch.nn.init.zeros_(model.mapper.logit_projection.bias)
    texts = ["".join(letters) for letters in itertools.permutations("abcd")]
    asked = requests(*[(text,) if kind.endswith("rolling") else ("", text) for text in texts])
    truth = torch.tensor([enumerated(model, [256, *text.encode()]) for text in texts])

    def error(**options):
        found = getattr(HarnessModel(model, byte_tokenizer(), **options), kind)(asked)
        return (torch.tensor(found).view(len(texts), -1)[:, 0] - truth).abs().mean().item()

    assert error() < error(draws=1) / 3 and error(particles=1024) < 0.05


def test_perplexity_does_not_depend_on_batching():
    model = tiny_model(vocab_size=257, eos_id=256, max_seq_len=16).eval()
    asked = requests(("a",), ("the cat",), (TEXT,), ("",))
    alone, together = (HarnessModel(model, byte_tokenizer(), batch_size=size) for size in (1, 8))
    assert together.loglikelihood_rolling(asked) == pytest.approx(alone.loglikelihood_rolling(asked))


def test_a_baseline_is_read_once_by_default_and_its_marker_is_not_scored():
    model, read = tiny_model(vocab_size=257, latent_bits=0, eos_id=256, bos_id=256).eval(), []
    model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].tolist()))
    adapter = HarnessModel(model, byte_tokenizer())
    adapter.loglikelihood(requests(("a", "bcd"), (" ", "e")))
    adapter.loglikelihood_rolling(requests(("abc",)))
    assert read == [[[256, *b"a"], [0, 256]], [[*b"bc"], [*b" e"]], [[256, *b"ab"]]]


def reciting(*pieces):
    """A model that follows each of these tokens by the next, and any other by the first."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(pieces))
    model, ids = build(tokenizer, eos_id=256, max_seq_len=64), [*map(tokenizer.token_to_id, pieces), 256]
    following = torch.full((tokenizer.get_vocab_size(),), ids[0])
    following[ids[:-1]] = torch.tensor(ids[1:])

    def recite(_, inputs, out):
        out.logits = torch.nn.functional.one_hot(following[inputs[0][:, -1:]], len(following)).float()

    model.register_forward_hook(recite)
    return model, tokenizer


THOUGHT = "<think>", "two?", "\n\nno", "</think>", "\n\nsix", " legs", "\n\nQ:"


@pytest.mark.parametrize(
    ("pieces", "prompt", "limit", "options", "answer"),
    [
        (THOUGHT, "Legs?", 20, {}, "six legs"),
        (THOUGHT, "Legs?<think>", 20, {}, "six legs"),
        (THOUGHT, "Legs?", 3, {}, "six"),  # the answer's own first tokens, here its bytes
        (THOUGHT, "Legs?", 20, {"think_tokens": 0}, "<think>two?"),
        (THOUGHT, "Legs?", 1, {"think_tokens": 2}, ""),
        (("hm", "\n\nso", "[done]", "six"), "Legs?", 20, {"think_end_token": "[done]"}, "six"),
        ((" six", "\n\nQ:", "</think>"), "Legs?", 20, {}, " six"),
    ],
)
def test_the_answer_and_its_stop_strings_come_after_the_reasoning(pieces, prompt, limit, options, answer):
    adapter = HarnessModel(*reciting(*pieces), **options)
    assert adapter.generate_until(requests((prompt, {"until": ["\n\n"], "max_gen_toks": limit}))) == [answer]
    assert [what for _, what in adapter.incomplete] == ([] if answer else ["unfinished_reasoning"])
