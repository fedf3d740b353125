import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import freetf
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.weights.pretrained import describe_pretrained, from_pretrained

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 128,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    YARN,
    YARN | {"attention_factor": 1.5, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
    YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
]
TOKENS = torch.randint(256, (2, 48), generator=torch.Generator().manual_seed(0))


def write(folder, family="Llama", shard="1GB", **settings):
    """Saves a model in which every parameter, norms and biases too, is random."""
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    original = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for name, parameter in original.named_parameters():
        parameter.normal_(float("norm" in name), 0.2)
    original.save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return original


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(model, original, **arguments):
    torch.testing.assert_close(model(TOKENS, **arguments).logits, original(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {}),
        ("Llama", {"tie_word_embeddings": True, "shard": "20KB"}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rms_norm_eps": 0.01}),
        ("Qwen2", {}),
        ("Qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, "max_window_layers": 3}),
        ("Qwen3", {"head_dim": 16, "tie_word_embeddings": True, "rms_norm_eps": 0.01}),
        ("Qwen3", {"head_dim": 8, "attention_bias": True}),
        ("Mistral", {"sliding_window": None, "head_dim": 16}),
        ("Mistral", {"sliding_window": 128}),
        ("SmolLM3", {"pad_token_id": None, "no_rope_layer_interval": 2}),
        ("SmolLM3", {"pad_token_id": None, "no_rope_layers": [0, 1, 0], "mlp_bias": True}),
    ],
)
def test_logits_equal_the_originals_for_any_codes(tmp_path, family, settings):
    original = write(tmp_path, family, **settings)
    model, tokenizer = from_pretrained(tmp_path)
    assert (model.config.latent_bits, model.config.latent_groups, model.config.eos_id) == (16, 1, 256)
    assert_same_logits(model, original)
    assert_same_logits(model, original, codes=torch.randint(2**16, TOKENS.shape))
    assert tokenizer.encode("ab").ids == [97, 98]


@pytest.mark.parametrize(
    ("family", "settings", "left_out"),
    [
        ("Qwen3", {}, ["head_dim"]),
        (
            "SmolLM3",
            {"pad_token_id": None, "num_hidden_layers": 4},
            ["no_rope_layers", "tie_word_embeddings"],
        ),
    ],
)
def test_a_terse_config_and_a_cache_give_what_transformers_does(tmp_path, family, settings, left_out):
    original = write(tmp_path, family, **settings)
    stored = json.loads((tmp_path / "config.json").read_text())
    terse = {key: stored[key] for key in stored.keys() - {*left_out, "rope_parameters", "layer_types"}}
    (tmp_path / "config.json").write_text(json.dumps(terse))
    model, tokenizer = from_pretrained(tmp_path, latent_bits=4)
    assert_same_logits(model, original)
    (ours,) = freetf.generate(model, tokenizer, "abc", temperature=0, max_new_tokens=8)
    assert ours.tokens == original.generate(torch.tensor([[*b"abc"]]), max_new_tokens=8)[0, 3:].tolist()


def test_an_import_takes_any_design_of_the_latent(tmp_path):
    original = write(tmp_path)
    design = {"latent_prior": "learned", "latent_span": 4, "latent_layer": 2, "encoder_layers": 2}
    assert_same_logits(from_pretrained(tmp_path, latent_bits=4, **design)[0], original)


def test_a_sliding_window_is_refused_unless_no_input_outgrows_it(tmp_path):
    original = write(tmp_path, "Mistral", sliding_window=48)
    with pytest.raises(UserError, match=r"window of 48 tokens.*max_seq_len"):
        from_pretrained(tmp_path, max_seq_len=49)
    assert_same_logits(from_pretrained(tmp_path, max_seq_len=48, latent_bits=0)[0], original)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_baseline_equals_llama_under_each_rope_scaling(tmp_path, scaling):
    original = write(tmp_path, rope_parameters=scaling | {"rope_theta": 500.0})
    model, _ = from_pretrained(tmp_path, latent_bits=0)
    assert sum(p.numel() for p in model.parameters()) == original.num_parameters()
    assert_same_logits(model, original)

    older = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=older, rope_theta=500)
    assert describe_pretrained(tmp_path, latent_bits=0)[0] == model.config


def test_half_precision_files_give_float32_and_survive_a_save(tmp_path):
    original = write(tmp_path, tie_word_embeddings=True, eos_token_id=[256, 3])
    weights = {name: w.bfloat16() for name, w in load_file(tmp_path / "model.safetensors").items()}
    original.load_state_dict(weights, strict=False)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(weights, tmp_path / "model.safetensors")
    model, tokenizer = freetf.from_pretrained(tmp_path, latent_bits=4, tie_embeddings=False)
    assert {p.dtype for p in model.parameters()} == {torch.float32} and model.config.eos_id == 256
    freetf.save(model, tokenizer, tmp_path / "ours")
    assert_same_logits(freetf.load(tmp_path / "ours")[0], original)
    with pytest.raises(UserError, match=r"freetf\.load"):
        from_pretrained(tmp_path / "ours")


def test_new_parameters_depend_on_the_seed_alone(tmp_path):
    write(tmp_path)
    state = torch.get_rng_state()
    a, b, other = (from_pretrained(tmp_path, latent_bits=4, seed=seed)[0].state_dict() for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    assert not torch.equal(a["table.weight"], other["table.weight"])


@pytest.mark.parametrize("size", [0.2, 50.0])
def test_the_latent_is_sized_for_the_stream_and_can_learn(tmp_path, size):
    original = write(tmp_path, tie_word_embeddings=True)
    original.get_input_embeddings().weight.normal_(0, size)
    original.save_pretrained(tmp_path)
    stream = original(TOKENS, output_hidden_states=True).hidden_states[1].square().mean().sqrt()
    model, _ = from_pretrained(tmp_path, latent_bits=8)
    assert 0.6 < 3 * model.table.weight.square().mean().sqrt() / stream < 1.6
    out = model(TOKENS[:, :-1], TOKENS[:, 1:])
    assert out.bit_logits.std(1).mean() > 0.02  # the encoder's query does not drown the text
    out.loss.backward()
    assert model.table.gate.grad.abs().max() > 0


@pytest.mark.parametrize("tied", [False, True])
def test_a_low_rank_embedding_is_factorised_without_loss(tmp_path, tied):
    original = write(tmp_path, tie_word_embeddings=tied)
    original.get_input_embeddings().weight.copy_(0.1 * torch.randn(260, 6) @ torch.randn(6, 32))
    original.save_pretrained(tmp_path)
    for rank in (6, 32):
        assert_same_logits(from_pretrained(tmp_path, embedding_rank=rank, latent_bits=4)[0], original)


def test_the_factorisation_is_the_best_of_its_rank_and_reports_its_error(tmp_path, caplog):
    table = write(tmp_path).get_input_embeddings().weight
    model, _ = from_pretrained(tmp_path, embedding_rank=8, latent_bits=0)
    error = ((model.embedding.get_embedding_matrix() - table).norm() / table.norm()).item()
    assert error == pytest.approx(float(torch.linalg.svdvals(table)[8:].norm() / table.norm()), abs=1e-5)
    assert float(re.search(r"error of (0\.\d+)", caplog.text)[1]) == pytest.approx(error, abs=1e-4)


def test_describing_reads_no_weights(tmp_path):
    write(tmp_path)
    overrides = {"latent_bits": 4, "max_seq_len": 16, "d_model": 32, "head_dim": 8, "n_kv_heads": None}
    config = from_pretrained(tmp_path, **overrides)[0].config
    assert (config.latent_bits, config.max_seq_len, config.kv_heads) == (4, 16, 2)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    assert describe_pretrained(tmp_path, **overrides)[0] == config
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("stored", "overrides", "named"),
    [
        ({"model_type": "gpt2"}, {}, "gpt2"),
        ({"hidden_act": "gelu"}, {}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, {}, "dynamic"),
        ({"rope_parameters": {"rope_type": "linear"}}, {}, "factor"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, {}, "quantised"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, {}, "sliding"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]}, {}, "sliding"),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1}, {}, "sliding"),
        (
            {
                "model_type": "smollm3",
                "use_sliding_window": True,
                "sliding_window": 8,
                "no_rope_layers": [0] * 3,
            },
            {},
            "sliding",
        ),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, {}, "wrong type"),
        ({}, {"qk_norm": True}, "qk_norm=False"),
        ({}, {"nope_layers": [3]}, "from 0 to 2"),
        ({"hidden_size": None}, {}, "wrong type"),
        ({"vocab_size": 200, "eos_token_id": 0}, {}, "257 tokens"),
        ({"intermediate_size": 64}, {}, "do not fit"),
        ({"num_hidden_layers": 2}, {}, "unknown tensor layers.2"),
        ({"mlp_bias": True}, {}, "lacks the tensor"),
        ({"tie_word_embeddings": True}, {}, "tie_embeddings to false"),
        ({}, {"d_model": 64, "n_kv_heads": 4}, "n_kv_heads=2, not 4; d_model=32, not 64"),
        ({}, {"tie_embeddings": True}, "tie_embeddings"),
        ({}, {"embedding_rank": 33}, "rank 32 at most"),
        ({}, {"latent_bit": 4}, "no setting latent_bit:"),
        ({}, {"latent_bits": "four"}, "wrong type"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, stored, overrides, named):
    write(tmp_path)
    edit_config(tmp_path, **stored)
    with pytest.raises(UserError, match=named):
        from_pretrained(tmp_path, **overrides)


@pytest.mark.parametrize(
    ("pattern", "named"), [("model-00002*", "model-00002"), ("model*", "pickled"), ("tok*", "tokenizer.json")]
)
def test_missing_files_are_named(tmp_path, pattern, named):
    write(tmp_path, shard="20KB")
    (tmp_path / "pytorch_model.bin").touch()
    for path in list(tmp_path.glob(pattern)):
        path.unlink()
    with pytest.raises(UserError, match=named):
        describe_pretrained(tmp_path)


def test_importing_a_model_needs_no_transformers(tmp_path):
    write(tmp_path)
    code = "import sys, freetf; freetf.from_pretrained(sys.argv[1]); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"]
)
def test_generation_ends_at_a_second_end_id_wherever_it_is_listed(tmp_path, file):
    import freetf.hf

    write(tmp_path, eos_token_id=256)
    model, tokenizer = from_pretrained(tmp_path, latent_bits=0)
    (free,) = freetf.generate(model, tokenizer, "ab", temperature=0, max_new_tokens=8)
    assert model.config.stop_ids is None and free.finish == "length"
    end = free.tokens[3]
    name, before = tokenizer.id_to_token(end), free.tokens[: free.tokens.index(end)]
    if file in ("config.json", "generation_config.json"):
        listed = json.loads((tmp_path / file).read_text()) | {"eos_token_id": [256, end]}
    else:
        listed = {"eos_token": name if file == "tokenizer_config.json" else {"content": name}}
    (tmp_path / file).write_text(json.dumps(listed))
    freetf.save(*from_pretrained(tmp_path, latent_bits=0), tmp_path / "ours")
    model = freetf.load(tmp_path / "ours")[0]
    (done,) = freetf.generate(model, tokenizer, "ab", temperature=0, max_new_tokens=8)
    assert (done.tokens, done.finish, model.config.eos_id) == (before, "eos", 256)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert theirs.generate(torch.tensor([[*b"ab"]]), max_new_tokens=8)[0, 2:].tolist() == [*before, end]
