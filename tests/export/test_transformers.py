"""Exports to transformers, with stock transformers as the oracle."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import freetf
from freetf.cli import export
from freetf.data.chat import ChatTemplate
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.export import export_model
from freetf.model.lora import add_adapters
from freetf.weights import tensors
from tests.tiny import modes_model, tiny_model
from tests.weights.test_pretrained import SCALINGS, TOKENS, write

pytestmark = pytest.mark.slow

END = 256
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est 東京?"}]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
FAMILIES = {
    "Llama": {"tie_word_embeddings": True, "rope_parameters": SCALINGS[2] | {"rope_theta": 500.0}},
    "Mistral": {"sliding_window": 128, "head_dim": 16},
    "Qwen2": {"rope_parameters": SCALINGS[4] | {"rope_theta": 500.0}},
    "Qwen3": {"head_dim": 16, "rms_norm_eps": 0.01},
    "SmolLM3": {"pad_token_id": None, "no_rope_layers": [1, 0, 1]},
}


def family_tokenizer(family):
    """Bytes and markers. Qwen cuts a text by its own rules, and Mistral marks spaces and adds a BOS."""
    tokenizer = byte_tokenizer()
    if family.startswith("Qwen"):
        rules = transformers.Qwen2Tokenizer().backend_tokenizer
        tokenizer.normalizer, tokenizer.pre_tokenizer = rules.normalizer, rules.pre_tokenizer
    if family == "Mistral":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False)
        tokenizer.train_from_iterator([json.dumps(CHAT), "the assistant says hello to a user"], trainer)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


def write_base(folder, family="Llama"):
    original = write(folder, family, **FAMILIES[family] | {"bos_token_id": None, "eos_token_id": 0})
    family_tokenizer(family).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHATML)
    return original


def exported(model, tokenizer, folder, **options):
    """The model as stock transformers opens its export, and its tokenizer."""
    freetf.save(model, tokenizer, folder / "ours")
    export_model(folder / "ours", folder / "out", "transformers", **options)
    return opened(folder / "out")


def opened(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_logits(stock, model, code=None, strength=1.0):
    codes = None if code is None else torch.full_like(TOKENS, code)
    wanted = model(TOKENS, codes=codes, strength=strength).logits.float()
    torch.testing.assert_close(stock(TOKENS).logits, wanted, atol=1e-4, rtol=0)


def chat_ids(tokenizer, **variables):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **variables).input_ids


def baseline(**overrides):
    return tiny_model(**{"vocab_size": 260, "eos_id": END, "latent_bits": 0} | overrides).float()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_baseline_leaves_as_the_model_that_came_in(tmp_path, family):
    original = write_base(tmp_path / "base", family)
    model, tokenizer = freetf.from_pretrained(tmp_path / "base", latent_bits=0)
    stock, theirs = exported(model, tokenizer, tmp_path)
    assert type(stock) is type(original)
    torch.testing.assert_close(stock.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert torch.equal(stock(TOKENS).logits, original(TOKENS).logits)
    assert theirs("a user 東").input_ids == tokenizer.encode("a user 東").ids
    assert chat_ids(theirs) == ChatTemplate.of(model.config, tokenizer).prompt(CHAT)
    assert theirs.eos_token == "<|im_end|>" and stock.generation_config.eos_token_id == [
        theirs.eos_token_id,
        0,
    ]
    assert_same_logits(stock, freetf.from_pretrained(tmp_path / "out", latent_bits=0)[0])


@pytest.mark.parametrize(
    ("family", "written"),
    {"Llama": "llama", "Mistral": "llama", "Qwen2": "llama", "SmolLM3": "smollm3"}.items(),
)
def test_a_code_and_the_adapters_are_built_in(tmp_path, family, written):
    write_base(tmp_path / "base", family)
    model, tokenizer = freetf.from_pretrained(tmp_path / "base", latent_posterior="exact", latent_bits=2)
    add_adapters(model, 2, 4, seed=0)
    model.modes.scale.fill_(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    stock, theirs = exported(model, tokenizer, tmp_path, code=2, strength=1.5)
    assert stock.config.model_type == written
    assert_same_logits(stock, model, 2, 1.5)
    with pytest.raises(AssertionError):
        assert_same_logits(stock, model, 2)
    (ours,) = freetf.generate(model, tokenizer, [CHAT], code=2, strength=1.5, temperature=0, max_new_tokens=6)
    reply = stock.generate(torch.tensor([prompt := chat_ids(theirs)]), max_new_tokens=6)[0, len(prompt) :]
    assert reply.tolist()[: len(ours.tokens)] == ours.tokens != []


@pytest.mark.parametrize(
    "design",
    [
        {"embedding_rank": 8},
        {"embedding_rank": 8, "tie_embeddings": True, "qkv_bias": True},
        {"mlp_bias": True, "out_bias": True, "latent_layer": 2},
        {"latent_layer": 0, "tie_embeddings": True, "qk_norm": True},
    ],
)
def test_a_model_from_scratch(tmp_path, design):
    model = modes_model(**design).float()
    assert_same_logits(exported(model, byte_tokenizer(), tmp_path, code=1)[0], model, 1)


def test_qwen2_with_another_tokenizer_is_written_as_llama_and_keeps_it(tmp_path):
    write(tmp_path / "base", "Qwen2")
    model, tokenizer = freetf.from_pretrained(tmp_path / "base", latent_bits=0)
    stock, theirs = exported(model, tokenizer, tmp_path)
    assert stock.config.model_type == "llama" and theirs("e\u0301").input_ids == [*"e\u0301".encode()]
    assert_same_logits(stock, model)


def test_a_run_on_plain_pairs_gets_its_marker(tiny, tmp_path):
    (pairs := tmp_path / "pairs.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n}+1=", "completion": f"{n + 1}"}) + "\n" for n in range(300))
    )
    short = ["model.latent_bits=0", "train.steps=2", "train.sample_tokens=0", f"data.path={pairs}"]
    freetf.train([*tiny, *short], tmp_path / "run")
    export.run([str(tmp_path / "run"), str(tmp_path / "out"), "--format=transformers"])
    (stock, theirs), (model, tokenizer) = opened(tmp_path / "out"), freetf.load(tmp_path / "run")
    assert theirs("7+1=").input_ids == [END, *b"7+1="]
    assert chat_ids(theirs) == ChatTemplate.of(model.config, tokenizer).prompt(CHAT)
    (ours,) = freetf.generate(model, tokenizer, "7+1=", temperature=0, max_new_tokens=4)
    reply = stock.generate(**theirs("7+1=", return_tensors="pt"), max_new_tokens=4)[0, 5:]
    assert theirs.decode(reply, skip_special_tokens=True) == ours.text


def test_the_variables_of_a_template_and_the_sampling_settings_leave_too(tmp_path):
    template = "\n{{ voice }}{{ 'on' if enable_thinking is not defined or enable_thinking }}" + CHATML
    variables = {"voice": 'it\'s "é"\n\\', "enable_thinking": False}
    model = baseline(chat_template=template, chat_variables=variables, sampling={"temperature": 0.7})
    stock, theirs = exported(model, family_tokenizer("Llama"), tmp_path)
    assert theirs.decode(chat_ids(theirs)).startswith(f"\n{variables['voice']}<|im_start|>")
    assert theirs.decode(chat_ids(theirs, voice="", enable_thinking=True)).startswith("\non<|im_start|>")
    settings = stock.generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.7, 0)


@pytest.mark.parametrize(("spare", "banned"), [(0.0, [257, 258, 259]), (-1.0, None)])
def test_rows_without_a_token_are_banned_only_if_the_model_would_draw_them(tmp_path, spare, banned):
    model = baseline().requires_grad_(False)
    model.embedding.weight[:, 0] = 1e3  # so this channel decides the logits
    model.head.weight[257:, 0] = 5 * spare
    assert exported(model, byte_tokenizer(), tmp_path)[0].generation_config.suppress_tokens == banned


def test_a_tokenizer_of_numbers_leaves_without_a_template(tmp_path):
    numbers = Tokenizer(models.WordLevel({str(n): n for n in range(260)}))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    _, theirs = exported(baseline(eos_id=None), numbers, tmp_path)
    assert theirs("3 17").input_ids == [3, 17] and theirs.chat_template is None


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("F16", torch.float16)])
def test_sixteen_bits(tmp_path, name, dtype):
    stock, _ = exported(model := baseline(), byte_tokenizer(), tmp_path, dtype=name)
    assert stock.dtype == dtype and torch.equal(stock.lm_head.weight, model.head.weight.to(dtype))


@pytest.mark.parametrize(
    ("design", "flags", "reason"),
    [
        ({"latent_bits": 4}, "", "latent at every position.*experiment=modes"),
        ({"latent_bits": 4, "latent_span": 0}, "", "encoder"),
        ({"qk_norm": True, "nope_layers": [0]}, "", "qk_norm and nope_layers"),
        ({"head_dim": 8, "d_model": 30}, "", "cannot open this model as a llama"),
        ({}, "--code=0", "no code"),
        ({}, "--strength=2", "no code"),
        ({}, "--dtype=q8_0", "one of f32"),
        ({"latent_bits": 2, "latent_posterior": "exact"}, "", "give --code, from 0 to 3"),
        ({"latent_bits": 2, "latent_posterior": "exact"}, "--code=4", "no code 4"),
        ({"latent_bits": 2, "latent_posterior": "exact"}, "--code=1 --strength=nan", "finite"),
        ({"latent_bits": 2, "latent_posterior": "exact", "qk_norm": True}, "--code=1", "--format gguf"),
    ],
)
def test_what_cannot_leave_exactly_is_refused(tmp_path, design, flags, reason):
    freetf.save(baseline(**design), byte_tokenizer(), tmp_path / "ours")
    with pytest.raises(UserError, match=reason):
        export.run(
            [str(tmp_path / "ours"), str(tmp_path / "new/out"), "--format=transformers", *flags.split()]
        )
    assert not (tmp_path / "new").exists()


def test_a_subclass_is_refused(tmp_path):
    class Mine(freetf.FreeTransformer):
        pass

    with pytest.raises(UserError, match="Mine"):
        exported(Mine(baseline().config), byte_tokenizer(), tmp_path)


def test_an_export_that_differs_fails_and_leaves_nothing(tmp_path, monkeypatch):
    freetf.save(modes_model().float(), byte_tokenizer(), tmp_path / "ours")
    (out := tmp_path / "out").mkdir()
    write_weights = tensors.write

    def one_block_late(path, weights, **options):
        first, second = (f"model.layers.{i}.mlp.down_proj.bias" for i in (0, 1))
        write_weights(path, weights | {first: weights[second], second: weights[first]}, **options)

    def other_ids(path, weights, **options):
        write_weights(path, weights, **options)
        (path.parent / "chat_template.jinja").write_text(CHATML)

    def users_file(path, weights, **options):
        write_weights(path, weights, **options)
        (out / "config.json").write_text("mine")

    faults = {
        one_block_late: "differ from freetf's",
        other_ids: "a conversation",
        users_file: "already exists",
    }
    for fault, message in faults.items():
        assert not list(out.iterdir())
        monkeypatch.setattr(tensors, "write", fault)
        with pytest.raises(UserError, match=message):
            export_model(tmp_path / "ours", out, "transformers", code=1)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"config.json": "mine"}


def test_the_room_for_rounding_hides_no_wrong_setting(tmp_path, monkeypatch):
    model = baseline(rope_scaling={"rope_type": "linear", "factor": 1.0001})
    written = transformers.AutoModelForCausalLM.from_pretrained

    def without_scaling(folder, **options):
        return written(folder, rope_parameters={"rope_type": "default", "rope_theta": 1e4}, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", without_scaling)
    with pytest.raises(UserError, match="differ from freetf's"):
        exported(model, byte_tokenizer(), tmp_path, dtype="bf16")


def test_the_card_names_the_base_model_through_runs_and_forks(tiny, tmp_path, text_file):
    write_base(base := tmp_path / "hub/models--acme--tiny-1/snapshots/0123", "Mistral")
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n# Tiny")
    settings = [word for word in tiny if not word.startswith(("model", "data.tok"))]
    settings += ["model=inherited", "train.steps=2", "train.sample_tokens=0"]
    modes = ["model.latent_posterior=exact", "model.latent_bits=1", "train.lora_rank=2"]
    freetf.train([*settings, *modes, f"init_from={base}"], tmp_path / "first")
    freetf.train([*settings, f"init_from={tmp_path / 'first'}"], tmp_path / "second")
    freetf.train([f"fork={tmp_path / 'second'}", "train.steps=3"], tmp_path / "fork")
    export_model(tmp_path / "fork", tmp_path / "own")
    lines = export_model(tmp_path / "own", tmp_path / "out", "transformers", code=1)
    assert "SGLang" in lines[-1] and "tolerance" in lines[1]

    model = freetf.load(tmp_path / "fork")[0]
    for folder in ("fork/model", "own", "out"):
        card = (tmp_path / folder / "README.md").read_text()
        assert "license: apache-2.0\nbase_model: acme/tiny-1\n" in card and "```python" in card
        assert f"| 1 | {model.modes.shares[1]:.1%} | {model.modes.lengths[1]:.1f} |" in card
        for path in (tmp_path / folder).iterdir():
            assert not any(
                x.encode() in path.read_bytes() for x in (str(tmp_path), text_file.read_text()[:12])
            )

    # A LoRA checkpoint leaves with its adapters merged.
    export_model(tmp_path / "first/best", tmp_path / "lora", "transformers", code=0)
    assert_same_logits(opened(tmp_path / "lora")[0], freetf.load(tmp_path / "first")[0], 0)


@pytest.mark.parametrize(
    ("card", "said"),
    [
        ("---\nlicense: other\nlicense_name: tiny-research\n---", "licence is `tiny-research`"),
        ("---\nlicense: [mit, cc-by-4.0]\n---", "licence is `mit, cc-by-4.0`"),
        ("---\nlicense: '`<script>'\n---", "could not read"),
        ("---\n: [\n---", "could not read"),
    ],
)
def test_a_local_base_model_has_only_its_folders_name(tmp_path, card, said):
    write(tmp_path / "tiny-1")
    (tmp_path / "tiny-1/README.md").write_text(card)
    freetf.save(*freetf.from_pretrained(tmp_path / "tiny-1", latent_bits=0), tmp_path / "ours")
    text = (tmp_path / "ours/README.md").read_text()
    assert "base model `tiny-1`" in text and said in text and tmp_path.name not in text


def test_a_base_model_that_is_edited_wrongly_is_explained(tmp_path):
    freetf.save(baseline(), byte_tokenizer(), tmp_path / "ours")
    path = tmp_path / "ours/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model": "acme/tiny-1"}))
    with pytest.raises(UserError, match="base_model must be like"):
        export_model(tmp_path / "ours", tmp_path / "out", "transformers")


def test_the_program_on_each_card_runs(tmp_path, capsys):
    model = modes_model(vocab_size=259, chat_template=CHATML, max_seq_len=128, sampling={"temperature": 0})
    exported(model.float(), tokenizer := family_tokenizer("Llama"), tmp_path, code=0)
    hello = [[{"role": "user", "content": "Hello!"}]]
    (reply,) = freetf.generate(model, tokenizer, hello, code=0, max_new_tokens=3)
    for folder in (tmp_path / "ours", tmp_path / "out"):
        program = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
        exec(program.replace("FOLDER_OR_HUB_NAME", str(folder)), {})
        assert reply.text and capsys.readouterr().out.startswith(reply.text)


def test_a_pipeline_peft_and_trl_run_without_freetf(tmp_path):
    model = modes_model(vocab_size=259, chat_template=CHATML, max_seq_len=128).float()
    model.config = replace(model.config, sampling={"temperature": 0.0})
    exported(model, tokenizer := family_tokenizer("Llama"), tmp_path, code=3)
    script = Path(__file__).with_name("without_freetf.py")
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-P", script, "out", json.dumps(CHAT)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads((tmp_path / "found.json").read_text())
    (ours,) = freetf.generate(model, tokenizer, [CHAT], code=3, max_new_tokens=8)
    assert found == {"reply": ours.text, "peft": True, "sft": True, "dpo": True, "grpo": True}
