import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.errors import UserError
from freetf.model import ops
from freetf.model.cache import KVCache
from freetf.model.cost import flops_per_token
from tests.tiny import SIZES, gradients, tiny_model

VARIANTS = [
    {},
    {"latent_bits": 0},
    {"latent_init": "plain", "n_layers": 1},
    {"latent_groups": 2, "embedding_rank": 8, "tie_embeddings": True, "free_bits_scope": "sequence"},
    {"latent_init": "gated", "embedding_rank": 8, "qkv_bias": True, "out_bias": True, "mlp_bias": True},
    {"qk_norm": True, "nope_layers": [0, 2]},
]


def test_with_given_codes_nothing_later_changes_a_logit():
    model, tokens, codes = tiny_model(), torch.randint(40, (2, 9)), torch.randint(64, (2, 9))
    logits = model(tokens, codes=codes).logits
    later = torch.arange(9) >= 5
    for changed in (model((tokens + later) % 40, codes=codes), model(tokens, codes=(codes + later) % 64)):
        assert torch.equal(changed.logits[:, :5], logits[:, :5])
        assert (changed.logits[:, 5] - logits[:, 5]).abs().amax(-1).min() > 1e-4


def test_drawn_codes_replay():
    model, tokens = tiny_model(), torch.randint(40, (2, 9))
    out = model(tokens)
    assert torch.equal(model(tokens, codes=out.codes).logits, out.logits)


@pytest.mark.parametrize("init", ["live", "plain"])
def test_bit_logits_see_later_tokens_and_differ_by_position(init):
    model, tokens = tiny_model(latent_init=init), torch.arange(9).unsqueeze(0)
    logits = model(tokens).bit_logits[0]
    tokens[0, -1] = 30
    assert (model(tokens).bit_logits[0] - logits).abs().amax(-1).min() > 1e-6
    assert torch.pdist(logits).min() > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("residual", [False, True])
def test_the_injection_block_follows_the_paper_unless_told(residual):
    model, seen = tiny_model(n_layers=5, latent_residual=residual), {}
    block = model.blocks[2]
    model.blocks[1].register_forward_hook(lambda m, args, out: seen.update(x=out))
    block.attention.register_forward_hook(
        lambda m, args, out: seen.update(q=args[0], kv=args[1], attended=out)
    )
    block.feed_forward_norm.register_forward_pre_hook(lambda m, args: seen.update(residual=args[0]))
    codes = model(torch.randint(40, (2, 9))).codes
    injected = seen["x"] + model.table.weight[codes]
    x = injected if residual else seen["x"]
    torch.testing.assert_close(seen["q"], block.attention_norm(x))
    torch.testing.assert_close(seen["kv"], block.attention_norm(injected))
    torch.testing.assert_close(seen["residual"], x + seen["attended"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(side):
    model, tokens, noise = tiny_model(), torch.randint(40, (1, 9)), torch.rand(1, 9, 6)
    real = slice(3, 9) if side == "left" else slice(0, 6)
    mask = torch.zeros(1, 9, dtype=torch.bool)
    mask[:, real] = True
    padded, alone = model(tokens, mask=mask, noise=noise), model(tokens[:, real], noise=noise[:, real])
    torch.testing.assert_close(padded.bit_logits[:, real], alone.bit_logits)
    torch.testing.assert_close(padded.logits[:, real], alone.logits)
    assert not padded.kl[~mask].any()


def test_masked_documents_are_as_if_alone_in_decoder_and_encoder():
    model, tokens, noise = tiny_model(), torch.randint(40, (1, 9)), torch.rand(1, 9, 6)
    packed = model(tokens, documents=torch.tensor([[7] * 4 + [900] * 5]), noise=noise)
    for part in (slice(0, 4), slice(4, 9)):
        alone = model(tokens[:, part], noise=noise[:, part])
        torch.testing.assert_close(packed.bit_logits[:, part], alone.bit_logits)
        torch.testing.assert_close(packed.logits[:, part], alone.logits)


def test_draws_equal_repeated_rows():
    model, tokens, noise = tiny_model(), torch.randint(40, (2, 9)), torch.rand(6, 9, 6)
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    shared = model(tokens, tokens, mask=mask, noise=noise, draws=3)
    tokens, mask = tokens.repeat_interleave(3, 0), mask.repeat_interleave(3, 0)
    repeated = model(tokens, tokens, mask=mask, noise=noise)
    torch.testing.assert_close((shared.ce, shared.kl, shared.loss), (repeated.ce, repeated.kl, repeated.loss))


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_gives_the_full_passs_logits(static):
    model, tokens, codes = tiny_model(), torch.randint(40, (2, 9)), torch.randint(64, (2, 9))
    cache, cuts = KVCache(9, static), [4, 1, 3, 1]
    with torch.no_grad():
        parts = zip(tokens.split(cuts, 1), codes.split(cuts, 1), strict=True)
        logits = torch.cat([model(t, codes=c, cache=cache).logits for t, c in parts], 1)
    torch.testing.assert_close(logits, model(tokens, codes=codes).logits)
    with pytest.raises(UserError, match="full"):
        model(tokens, codes=codes, cache=cache)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_gradient(variant):
    model, tokens = tiny_model(**variant), torch.randint(40, (2, 9))
    out = model(tokens, targets=tokens, free_bits=100)  # so the encoder's comes through the mapper alone
    assert out.logits is None
    assert [name for name, gradient in gradients(model, out.loss).items() if not gradient.any()] == []


@pytest.mark.slow
@pytest.mark.parametrize("variant", [VARIANTS[0], VARIANTS[3]])
def test_the_model_compiles_as_one_graph_and_equals_the_hand_written_gradients(variant):
    model, tokens = tiny_model(**variant), torch.randint(40, (2, 9))
    inputs = {"tokens": tokens, "targets": tokens.roll(1), "noise": torch.rand(2, 9, 6)}
    if variant:
        inputs |= {"mask": torch.arange(9) < torch.tensor([[9], [4]]), "documents": tokens.cumsum(1) // 70}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        gradients(model, compiled(**inputs).loss), gradients(model, model(**inputs).loss)
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_forward_and_backward_read_no_value(variant):
    """Meta tensors have none, so anything that would stall a GPU fails here."""
    with torch.device("meta"):
        model, tokens = FreeTransformer(FreeTransformerConfig(**SIZES | variant)), torch.zeros(2, 9).long()
    model(tokens, targets=tokens, mask=tokens > 0, documents=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_bf16_keeps_positions_256_and_257_apart(monkeypatch):
    seen, split = [], ops.split_heads
    monkeypatch.setattr(ops, "split_heads", lambda *args: seen.append(split(*args)) or seen[-1])
    model = tiny_model(max_seq_len=258, n_layers=1, latent_bits=0).bfloat16()
    assert model(torch.zeros(1, 258).long()).logits.dtype == torch.bfloat16
    assert (seen[0][0, :, 256] - seen[0][0, :, 257]).abs().max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"d_model": 64},
        {"d_model": 256, "embedding_rank": 128, "tie_embeddings": True},
        {"d_model": 768, "embedding_rank": 256, "tie_embeddings": True, "n_heads": 12},
        {"d_model": 1536, "tie_embeddings": True, "n_heads": 12},
        {"d_model": 4096, "embedding_rank": 256, "tie_embeddings": True, "n_heads": 2, "head_dim": 128},
    ],
)
def test_the_start_is_sound_at_every_width(sizes):
    config = FreeTransformerConfig(n_layers=2, d_ff=256, latent_groups=4, **sizes)
    model, tokens = FreeTransformer(config), torch.randint(4096, (2, 65))
    with torch.no_grad():
        out = model(tokens[:, :-1], targets=tokens[:, 1:])
    assert out.ce.mean() == pytest.approx(math.log(4096), abs=0.4)
    assert 0.05 < out.kl.mean() / math.log(2) < 0.35


def test_a_live_encoder_starts_by_looking_ahead_and_the_injection_at_itself(monkeypatch):
    peaks, attend = [], ops.attend

    def spy(q, k, v, *rest):
        peaks.append((q @ k.mT).mean(0)[:, 8].argmax(-1).tolist())
        return attend(q, k, v, *rest)

    monkeypatch.setattr(ops, "attend", spy)
    FreeTransformer(FreeTransformerConfig(d_model=64, n_layers=2, latent_groups=4))(
        torch.randint(99, (64, 16))
    )
    assert peaks[1:] == [[9, 10, 11, 12], [8, 8, 8, 8]]


def test_plain_adds_nothing_and_a_baseline_starts_with_the_same_decoder():
    config = FreeTransformerConfig(**SIZES, latent_init="plain")
    free, baseline = (
        FreeTransformer(config),
        FreeTransformer(replace(config, latent_bits=0, latent_groups=-5)),
    )
    free.initialise(3), baseline.initialise(3)
    weights = free.state_dict()
    assert all(torch.equal(weights.pop(name), weight) for name, weight in baseline.state_dict().items())
    assert {name.split(".")[0] for name in weights} == {"encoder", "mapper", "table"}
    assert not any("focus" in name for name in weights)


@pytest.mark.parametrize("variant", [{"latent_bits": 0}, {"latent_bits": 12}, {"embedding_rank": 64}])
def test_the_flop_count_matches_torchs(variant):
    config = FreeTransformerConfig(**{"n_layers": 2, "latent_bits": 8, "tie_embeddings": True} | variant)
    model, tokens = FreeTransformer(config), torch.randint(99, (32, 4))  # too short for attention to count
    addmm_ = {torch.ops.aten.addmm_: lambda _, a, b, **kwargs: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=addmm_) as counter:
        model(tokens, targets=tokens).loss.backward()
    assert flops_per_token(config, 4) * tokens.numel() == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"d_model": 250, "latent_groups": 3}, "multiple of n_heads.*divisor"),
        ({"n_kv_heads": 3}, "n_kv_heads"),
        ({"d_model": 12}, "even head size"),
        ({"n_layers": 0, "d_ff": -1}, "n_layers.*d_ff"),
        ({"latent_bits": 32}, "raise latent_groups"),
        ({"free_bits": math.nan}, "free_bits"),
        ({"free_bits_scope": "batch"}, "token or sequence"),
    ],
)
def test_impossible_configs_name_every_fault(sizes, words):
    with pytest.raises(UserError, match=words):
        FreeTransformerConfig(**sizes)


@pytest.mark.slow
def test_using_the_model_loads_no_training_library():
    code = (
        "import sys, freetf; assert 'torch' not in sys.modules; freetf.load, freetf.generate;"
        "freetf.FreeTransformer(freetf.FreeTransformerConfig(latent_groups=4));"
        "print({'lightning', 'hydra', 'datasets', 'wandb', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_look_back_aims_each_first_head_at_one_of_the_last_tokens(monkeypatch, kv_heads):
    sizes = {"vocab_size": 40, "d_model": 128, "n_layers": 2, "n_kv_heads": kv_heads, "latent_bits": 0}
    model = FreeTransformer(FreeTransformerConfig(**sizes, qkv_bias=True, look_back=8))
    seen, attend = [], ops.attend
    monkeypatch.setattr(ops, "attend", lambda q, k, *rest: seen.append((q, k)) or attend(q, k, *rest))
    model(torch.randint(40, (32, 64)))
    q, k = seen[0]
    scores = (q[:, :, -1:] @ k.repeat_interleave(4 // kv_heads, 1).mT).mean(0)[:, 0]
    assert (63 - scores.argmax(1)).tolist() == [1, 2, 3, 4]
    assert (
        not model.blocks[1].attention.query.bias.any()
        and not model.blocks[0].attention.key_value.bias[-64:].any()
    )
