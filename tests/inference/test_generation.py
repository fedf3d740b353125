import pytest
import torch

from freetf import generate
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.inference.decoding import Decoder, Sampler
from freetf.inference.steering import Steering, encode_latents, load_latents, save_latents
from freetf.model.latent import unpack_bits
from tests.tiny import tiny_model

TOKENIZER = byte_tokenizer()
PROMPTS = ["a", "hello", "hello world"]


@pytest.fixture
def model():
    return tiny_model(vocab_size=257, max_seq_len=48, eos_id=256)


def run(model, prompts=PROMPTS, **options):
    return generate(
        model, TOKENIZER, prompts, **{"max_new_tokens": 12, "seed": 0, "stop_at_eos": False} | options
    )


@pytest.mark.parametrize("bits", [0, 6])
def test_cached_generation_equals_a_full_pass(bits):
    model = tiny_model(vocab_size=257, latent_bits=bits)
    for prompt, done in zip(PROMPTS, run(model, temperature=0), strict=True):
        tokens = torch.tensor([[*prompt.encode(), *done.tokens[:-1]]])
        logits = model(tokens, codes=torch.tensor([done.codes])).logits
        assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == done.tokens


@torch.no_grad()
def test_prompts_of_1_5_and_11_tokens_are_each_as_when_alone(model):
    assert run(model) == [run(model, prompt)[0] for prompt in PROMPTS]
    ids = [list(prompt.encode()) for prompt in PROMPTS]
    together = Decoder(model, ids, 1, torch.rand(3, 12, 6)).prefill.bit_logits
    for row, prompt in enumerate(ids):
        torch.testing.assert_close(together[row, -len(prompt) :], model(torch.tensor([prompt])).bit_logits[0])


@torch.no_grad()
def test_the_prompt_has_posterior_latents_and_the_rest_uniform_ones(model):
    model.mapper.logit_projection.bias.fill_(40)
    codes = torch.tensor([done.codes for done in run(model, ["abc"] * 64, max_new_tokens=30)])
    assert (codes[:, :3] == 63).all()
    assert (unpack_bits(codes[:, 3:], 6).float().mean((0, 1)) - 0.5).abs().max() < 0.04
    assert run(model, "abc", steering=Steering(prior_prompt=True))[0].codes[:3] != [63] * 3


@torch.no_grad()
def test_rows_that_only_pad_the_vocabulary_are_never_sampled():
    model, tokenizer = tiny_model(vocab_size=320), byte_tokenizer()
    tokenizer.add_tokens([f"<{i}>" for i in range(43)])
    model.head.weight[300:] *= 50
    for options in ({}, {"temperature": 0}, {"top_k": 400}, {"top_p": 0.9}):
        assert (
            max(t for done in generate(model, tokenizer, ["a"] * 8, seed=0, **options) for t in done.tokens)
            < 300
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_the_sampler_draws_the_right_distribution(options, expected):
    noise = (torch.arange(1000).unsqueeze(1) + 0.5) / 1000
    tokens = Sampler(**options)(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, -1), noise)
    assert (tokens.flatten().bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=0.0015)


def test_each_way_to_end(model):
    (free,) = run(model, "a", max_new_tokens=30)
    assert (free.finish, len(free.tokens)) == ("length", 30)
    stop = next(char for char in free.text[3:] if char.isascii())
    (stopped,) = run(model, "a", max_new_tokens=30, stop=[stop])
    assert (stopped.finish, stopped.text) == ("stop", free.text.split(stop)[0])
    full, short = run(model, ["x" * 45, "a"], max_new_tokens=30)
    assert (full.finish, len(full.tokens), len(full.codes), short) == ("context", 4, 48, free)
    with pytest.raises(UserError, match=r"49 tokens.*holds 48"):
        run(model, "x" * 49)
    model.config.eos_id = free.tokens[4]
    (ended,) = run(model, "a", stop_at_eos=True)
    assert (ended.finish, ended.tokens) == ("eos", free.tokens[:4])


def test_streamed_pieces_add_up_with_characters_whole(model):
    pieces = [[] for _ in range(16)]
    done = run(model, ["é"] * 16, max_new_tokens=40, on_text=lambda row, piece: pieces[row].append(piece))
    assert ["".join(row) for row in pieces] == [d.text for d in done]
    assert [d.text for d in done] == [TOKENIZER.decode(d.tokens, skip_special_tokens=False) for d in done]
    assert min(map(len, pieces)) > 5


def test_the_latent_seed_is_apart_from_the_token_seed(model):
    (a,), (b,), (c,) = (
        run(model, "a", seed=s, steering=Steering(seed=z)) for s, z in [(0, 5), (1, 5), (0, 6)]
    )
    assert a.codes == b.codes != c.codes and a.tokens != b.tokens


def test_a_batch_can_share_its_latents(model):
    a, b, c = run(model, ["a", "a", "hello"], steering=Steering(shared=True))
    assert a.codes == b.codes == c.codes[:12] and a.tokens != b.tokens


def test_saved_latents_replay(model, tmp_path):
    first = run(model)
    save_latents(tmp_path / "z.json", [done.codes for done in first])
    assert run(model, steering=Steering(seed=99, codes=load_latents(tmp_path / "z.json"))) == first


@torch.no_grad()
def test_latents_from_a_reference_text_and_pins(model):
    model.mapper.logit_projection.weight *= 1e4
    codes = encode_latents(model, TOKENIZER, "reference")
    assert codes == model(torch.tensor([list(b"reference")])).codes[0].tolist()
    assert run(model, "abc", steering=Steering(codes=[codes]))[0].codes[:9] == codes
    (free,), (pinned,) = run(model, "abc"), run(model, "abc", steering=Steering(pins={0: 1, 4: 0}))
    assert pinned.codes == [(code | 1) & ~16 for code in free.codes] != free.codes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top-p"),
        ({"steering": Steering(pins={6: 1})}, "0 to 5"),
        ({"steering": Steering(codes=[[64]])}, "0 to 63"),
        ({"steering": Steering(codes=[[1], [2]])}, "2 latent sequences for 3"),
    ],
)
def test_bad_options(model, options, words):
    with pytest.raises(UserError, match=words):
        run(model, **options)
