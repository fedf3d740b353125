"""freetf.hf under peft, transformers' Trainer and TRL."""

import copy
import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from datasets import Dataset

import freetf
from freetf.errors import UserError
from tests.test_hf import MODES, opened, seeded

pytestmark = pytest.mark.slow

PAIRS = [("a", "bcdefgh"), ("hello", " you"), ("one two", "!"), ("xy", "zzzzzzzzzzz")]
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
FACTORISED = {"embedding_rank": 8, "tie_embeddings": True}


def arguments(kind, folder, **options):
    """The defaults, but for one plain step of SGD on the CPU."""
    step = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    return kind(str(folder / "out"), **step | {"use_cpu": True, "bf16": False, "report_to": "none"} | options)


def tokenized(prompt, reply):
    ids = [*prompt.encode(), *reply.encode(), 256]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def scored_alone(model):
    """freetf's own output for each pair, and the pair's share of all targets."""
    total = sum(len(reply) + 1 for _, reply in PAIRS)
    for pair in PAIRS:
        ids, labels = (torch.tensor([x]) for x in tokenized(*pair).values())
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        noise = torch.full((*ids.shape, model.config.latent_bits), 0.5)
        yield model(ids, targets, noise=noise), (len(pair[1]) + 1) / total, total


@pytest.fixture
def even_noise(monkeypatch):
    """Latents that do not depend on how the examples are batched."""
    monkeypatch.setattr(torch, "rand", lambda *shape, **options: torch.full(shape, 0.5, **options))


@pytest.mark.parametrize(
    ("design", "layout"),
    [
        ({}, "accumulated"),
        ({}, "trainer"),
        (FACTORISED | {"latent_span": 4, "latent_prior": "learned"}, "packed"),
        (MODES, "packed"),
        (MODES | {"tie_embeddings": True}, "accumulated"),
        (MODES, "trainer"),
        (FACTORISED | {"latent_bits": 0}, "packed"),
    ],
    ids=str,
)
@pytest.mark.usefixtures("even_noise")
def test_a_step_is_the_step_of_freetfs_own_objective(tmp_path, design, layout):
    budget = {} if "latent_posterior" in design else {"free_bits": 0.01}
    model, wrapped, tokenizer = opened(tmp_path, **design, **budget)
    accumulated = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    if layout == "trainer":
        args = arguments(transformers.TrainingArguments, tmp_path, **accumulated)
        data = Dataset.from_list([tokenized(*pair) for pair in PAIRS])
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(wrapped, args, collator, data, data)
    else:
        options = accumulated if layout == "accumulated" else {"packing": True, "max_length": 32}
        args, data = arguments(trl.SFTConfig, tmp_path, **options), Dataset.from_list(ROWS)
        trainer = trl.SFTTrainer(wrapped, args, train_dataset=data, eval_dataset=data)

    nll = sum((out.ce + out.kl).sum().item() / total for out, _, total in scored_alone(model))
    trainer.args.per_device_eval_batch_size = 4
    assert trainer.evaluate()["eval_loss"] == pytest.approx(nll, rel=1e-5)
    outputs = list(scored_alone(model.train()))
    loss = sum(out.loss * share for out, share, _ in outputs)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    if model.config.has_modes:
        model.modes.update(sum(out.code_sums for out, *_ in outputs))
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(wrapped.state_dict(), model.state_dict(), atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("design", "saved"), [(FACTORISED, ["table"]), (MODES, ["modes"])], ids=["encoder", "modes"]
)
def test_lora_trains_the_latent_and_its_adapter_merges_into_a_freetf_model(tmp_path, design, saved):
    base = tmp_path / "base"
    model, _, tokenizer = opened(base, **design)
    assert json.loads((base / "config.json").read_text())["architectures"] == ["FreetfForCausalLM"]
    trainer = trl.SFTTrainer(
        str(base),
        arguments(trl.SFTConfig, tmp_path, max_steps=2, pad_to_multiple_of=None),
        train_dataset=Dataset.from_list(ROWS),
        peft_config=peft.LoraConfig(target_modules="all-linear", modules_to_save=saved),
    )
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    again = transformers.AutoModelForCausalLM.from_pretrained(base)
    merged = peft.PeftModel.from_pretrained(again, tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    tuned = freetf.load(tmp_path / "merged")[0]

    tokens, codes = torch.randint(256, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    expected = trainer.model.eval()(tokens, codes=codes).logits
    torch.testing.assert_close(tuned(tokens, codes=codes).logits, expected)
    latent = ["modes.weight", "modes.shares", "modes.lengths"]
    if model.config.has_encoder:
        latent = ["table.weight", "mapper.logit_projection.weight", "encoder.block.feed_forward.down.weight"]
    assert not any(torch.equal(tuned.state_dict()[name], model.state_dict()[name]) for name in latent)


@pytest.mark.parametrize(
    ("design", "targets"),
    [(MODES, ["head"]), ({"tie_embeddings": True}, ["embedding"]), (FACTORISED, ["A", "B"])],
    ids=str,
)
def test_an_adapter_on_the_head_or_a_tied_embedding_is_not_bypassed(tmp_path, design, targets):
    _, wrapped, _ = opened(tmp_path, **design)
    tokens = torch.randint(256, (2, 9))
    before = seeded(wrapped, tokens, labels=tokens)
    adapted = peft.get_peft_model(wrapped, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    out = seeded(adapted, tokens, labels=tokens, output_hidden_states=True)
    torch.testing.assert_close(adapted.get_output_embeddings()(out.hidden_states[-1]), out.logits)
    merged = seeded(adapted.merge_and_unload(), tokens, labels=tokens)
    torch.testing.assert_close((merged.loss, merged.logits), (out.loss, out.logits), atol=1e-4, rtol=0)
    assert not torch.allclose(out.logits, before.logits, atol=1e-3)


@pytest.mark.parametrize(
    ("design", "options", "lora", "reason"),
    [
        ({}, {"loss_type": "dft"}, False, "weighs tokens unequally"),
        ({}, {"label_smoothing_factor": 0.1}, False, "needs `labels`"),
        ({"latent_init": "gated"}, {}, True, r'modules_to_save=\["table"\]'),
        (MODES, {}, True, r'modules_to_save=\["modes"\]'),
    ],
    ids=["dft", "smoothing", "shut gate", "frozen modes"],
)
def test_sft_that_would_spoil_the_latent_is_refused(tmp_path, design, options, lora, reason):
    _, wrapped, _ = opened(tmp_path, **design)
    config = peft.LoraConfig(target_modules="all-linear") if lora else None
    args = arguments(trl.SFTConfig, tmp_path, **options)
    with pytest.raises(UserError, match=reason):
        trl.SFTTrainer(wrapped, args, train_dataset=Dataset.from_list(ROWS), peft_config=config).train()


@pytest.mark.parametrize("bits", [0, 6])
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_train_unless_they_hide_the_text_from_the_encoder(tmp_path, method, bits):
    wrapped, tokens = opened(tmp_path, latent_bits=bits)[1], torch.randint(256, (2, 9))
    adapted = peft.get_peft_model(wrapped, method(task_type="CAUSAL_LM", num_virtual_tokens=2)).train()
    if bits and method is peft.PrefixTuningConfig:
        with pytest.raises(UserError, match="prefix tuning"):
            adapted(tokens, labels=tokens)
    else:
        adapted(tokens, labels=tokens).loss.backward()
        assert all(parameter.grad.any() for parameter in adapted.prompt_encoder.parameters())


@pytest.mark.parametrize("design", [{}, MODES, {"latent_bits": 0}], ids=str)
def test_dpo_and_grpo_take_only_a_baseline(tmp_path, design):
    model, wrapped, _ = opened(tmp_path, **design)
    rows = [{"prompt": prompt, "chosen": reply, "rejected": "no"} for prompt, reply in PAIRS]

    def dpo():
        args = arguments(trl.DPOConfig, tmp_path, pad_to_multiple_of=None)
        return trl.DPOTrainer(copy.deepcopy(wrapped), args=args, train_dataset=Dataset.from_list(rows))

    def reward(completions, **_):
        return [float(i) for i in range(len(completions))]

    def grpo():
        args = arguments(trl.GRPOConfig, tmp_path, max_completion_length=4)
        return trl.GRPOTrainer(copy.deepcopy(wrapped), reward, args, Dataset.from_list(rows))

    for build in (dpo, grpo):
        if model.config.latent_bits:
            with pytest.raises(UserError, match=f"TRL's {build.__name__} trainer"):
                build()
        else:
            trainer = build()
            trainer.train()
            assert not torch.equal(trainer.model.head.weight, model.head.weight)
