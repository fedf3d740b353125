"""Training on conversations: what their latents pay, and the template's way into the model folder."""

import itertools
import json
import math

import lightning as L
import pytest
import torch
import transformers

import freetf
import freetf.hf
from freetf import CorpusDataModule, DataConfig, FreeTransformer, FreeTransformerConfig, FreeTransformerModule
from freetf.data.chat import PLAIN_TEMPLATE, ChatTemplate
from freetf.data.corpus import prepare
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.inference.batches import model_inputs
from freetf.inference.likelihood import WindowScorer
from freetf.weights.description import read_chat_fields
from tests.jobs import train

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}{{ m.content }}{{ end_token }}{% endfor %}"
    "{{ 'a' if add_generation_prompt }}"
)
TINY = {"d_model": 16, "n_layers": 2, "n_heads": 2, "d_ff": 16, "max_seq_len": 64}


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def chats(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": turns(f"{i}?", "a", "Why?", "b")}) for i in range(12)))
    return path


def short_batch(tmp_path):
    """Two exchanges in six positions, of which four have a target."""
    (path := tmp_path / "short.jsonl").write_text(json.dumps({"messages": turns("q", "a", "rs", "b")}))
    source = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    config = DataConfig("files", str(path), tokenizer="bytes", seq_len=7, cache_dir=str(tmp_path / "cache"))
    corpus = prepare(config, model=FreeTransformerConfig(chat_template=source), split="all")
    return model_inputs(corpus.validation()["files"].batch([0]), torch.device("cpu"))


def informed_model(**fields):
    """A model whose bits say much, and matter."""
    torch.manual_seed(0)
    model = FreeTransformer(FreeTransformerConfig(vocab_size=257, latent_bits=1, **TINY | fields)).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    return model.requires_grad_(False)


def test_nll_is_a_bound_on_the_replies_only_if_every_turn_pays(tmp_path):
    batch, model = short_batch(tmp_path), informed_model()
    assert batch["targets"].tolist() == [[*b"a", 256, -100, -100, *b"b", 256, -100]]
    codes = torch.tensor(list(itertools.product((0, 1), repeat=7)))
    ce = model(**batch, codes=codes, draws=len(codes)).ce.sum(1).double()
    exact = 7 * math.log(2) - (-ce).logsumexp(0)
    out = model(**batch)
    ones = out.bit_logits[0, :, 0].double().sigmoid()
    q = torch.where(codes == 1, ones, 1 - ones).prod(1)
    # Padding has no KL, so its bit is summed over as the prior would be.
    gap = (q * ce).sum() + (out.kl * out.charged).sum() - exact
    posterior = (-ce).softmax(0).view(-1, 2).sum(1)
    q = q.view(-1, 2).sum(1)
    assert 0 < float(gap) == pytest.approx(float((q * (q / posterior).log()).sum()), abs=1e-4)
    assert out.kl[0, 2:4].sum() > 0.01  # so leaving out the second question would show


def test_the_particle_filter_reaches_the_likelihood_of_the_replies(tmp_path):
    batch, model = short_batch(tmp_path), informed_model()
    codes = torch.tensor(list(itertools.product((0, 1), repeat=7)))
    exact = 7 * math.log(2) - (-model(**batch, codes=codes, draws=len(codes)).ce.sum(1)).logsumexp(0)
    sums = WindowScorer(model, particles=60_000).score(batch, [0])
    assert float(sums["pf_nll"]) == pytest.approx(float(exact), abs=0.05)


def test_a_finished_run_on_conversations_has_its_filtered_bound(chats, tmp_path):
    run = tmp_path / "run"
    train(
        *("model=free_tiny", "logger=none", "train.steps=2", "train.batch_size=2", "train.sample_tokens=0"),
        *("data=files", f"data.path={chats}", "data.tokenizer=bytes", "data.seq_len=64"),
        *("trainer.accelerator=cpu", f"data.cache_dir={tmp_path}/cache", f"run_dir={run}"),
        "data.val_fraction=0.4",
    )
    summary = json.loads((run / "summary.json").read_text())
    assert 0 < summary["pf_nll"] < summary["nll"] + 0.5


@pytest.mark.parametrize("scope", ["token", "sequence"])
def test_a_questions_latents_get_no_free_bits(tmp_path, scope):
    batch, model = short_batch(tmp_path), informed_model(free_bits=1.0, free_bits_scope=scope)
    out = model(**batch)
    assert float(out.loss * 4 - out.ce.sum()) == pytest.approx(float(out.kl[0, 2:4].sum()), abs=1e-4)
    # The questions' latents do see the later answer, and do reach it: this is what they pay for.
    other = batch | {"tokens": batch["tokens"].index_fill(1, torch.tensor([5]), 7)}
    assert not torch.allclose(model(**other).bit_logits[0, 2:4], out.bit_logits[0, 2:4])
    flipped = out.codes.clone()
    flipped[0, 2] ^= 1
    assert model(**batch, codes=flipped).ce[0, 4] != out.ce[0, 4]


@pytest.fixture
def instruct(tmp_path):
    """A tiny Llama whose template ends a turn with a marker that none of its files lists as an end."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<go>", "<stop>"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=259, eos_token_id=256, bos_token_id=257, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path / "instruct")
    tokenizer.save(str(folder / "tokenizer.json"))
    stored = {"chat_template": TEMPLATE, "bos_token": {"content": "<go>"}, "end_token": "<stop>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(stored))
    return folder


def test_the_template_travels_from_an_import_to_transformers(instruct, chats, tmp_path):
    run = tmp_path / "run"
    settings = [
        *(f"init_from={instruct}", "model=inherited", "model.latent_bits=2", "logger=none", "train.steps=2"),
        *("trainer.accelerator=cpu", "train.batch_size=2", "train.sample_tokens=2", "train.particles=0"),
        *("data=files", f"data.path={chats}", "data.seq_len=32", f"data.cache_dir={tmp_path}/cache"),
        f"run_dir={run}",
    ]
    train(*settings, "train.stop_at=1")
    (instruct / "tokenizer_config.json").unlink()  # The checkpoint has it now.
    train(*settings)
    asked = [257, *b"uHi", 258, *b"a"]
    for path in (run / "checkpoints/step_000002", run / "model"):
        model, tokenizer = freetf.load(path)
        assert ChatTemplate.of(model.config, tokenizer).prompt(turns("Hi")) == asked
        assert model.config.end_ids == [256, 258]
    theirs = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert theirs.apply_chat_template(turns("Hi"), add_generation_prompt=True)["input_ids"] == asked
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    assert loaded.generation_config.eos_token_id == [256, 258]
    loaded.save_pretrained(again := tmp_path / "again")
    theirs.save_pretrained(again)
    model, tokenizer = freetf.load(again)
    assert ChatTemplate.of(model.config, tokenizer).prompt(turns("Hi")) == asked
    with pytest.raises(UserError, match="the chat template changed"):
        train(*settings, "train.steps=3", "+model.chat_variables={end_token:'<go>'}")


@pytest.mark.parametrize("imported", [True, False])
def test_a_trainer_of_ones_own_uses_the_models_template_and_saves_it(instruct, chats, tmp_path, imported):
    if imported:
        model, tokenizer = freetf.from_pretrained(instruct, latent_bits=2)
    else:
        model, tokenizer = (
            FreeTransformer(FreeTransformerConfig(vocab_size=257, latent_bits=2, **TINY)),
            byte_tokenizer(),
        )
    config = DataConfig("files", str(chats), seq_len=64, cache_dir=str(tmp_path / "cache"))
    data = CorpusDataModule(config, 2, tokenizer=tokenizer)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    L.Trainer(max_steps=1, accelerator="cpu", **quiet).fit(FreeTransformerModule(model), datamodule=data)
    assert next(data.corpus.validation_text()).startswith("<go>u" if imported else "User:\n")
    freetf.save(model, data.tokenizer, tmp_path / "saved")
    assert (tmp_path / "saved/chat_template.jinja").read_text() == (TEMPLATE if imported else PLAIN_TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    whole = turns("a", "b")
    assert theirs.apply_chat_template(whole)["input_ids"] == data.corpus.chat.encode(whole)[0]


def test_a_templates_file_wins_and_one_for_tools_is_used_with_tools(tmp_path):
    named = [
        {"name": "default", "template": "old {{ 1 }}"},
        {"name": "tool_use", "template": "\ntools {{ tools[0].name }} \n"},
    ]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (tmp_path / "chat_template.jinja").write_text("\ufeffnew\r\n {{ 1 }}\r\n", newline="")
    chat = ChatTemplate.of(FreeTransformerConfig(**read_chat_fields(tmp_path)), byte_tokenizer())
    assert (chat.render(turns("a")), chat.render(turns("a"), [{"name": "add"}])) == (
        "new\n 1",
        "\ntools add ",
    )
