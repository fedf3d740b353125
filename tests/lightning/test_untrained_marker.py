"""A base model whose chat template ends a turn with a marker that pretraining never saw."""

import json

import pytest
import torch

import freetf
from freetf.data.chat import ChatTemplate
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.weights.checkpoint import checkpoint_path
from tests.jobs import assert_agrees, column, launch, train
from tests.weights.test_pretrained import write

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
END, SPARE = 257, [258, 259]
SETTINGS = """
model.latent_bits=0 data=files data.seq_len=24 data.val_fraction=0.2 train.batch_size=4 train.steps=4
train.sample_tokens=0 train.particles=0 logger=none trainer.accelerator=cpu optimizer.lr=2e-2
"""
LORA, CURE = "train.lora_rank=4", "train.lora_embeddings=true"


def command(folder, twins=SPARE, tied=False):
    """Writes the model, in whose head the `twins` have almost the row of END, and some conversations."""
    base = write(folder / "base", tie_word_embeddings=tied)
    base.lm_head.weight[twins] = base.lm_head.weight[END] + 1e-3 * torch.randn(len(twins), 32)
    base.save_pretrained(folder / "base")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|end|>", "<|spare1|>", "<|spare2|>"])
    tokenizer.save(str(folder / "base/tokenizer.json"))
    (folder / "base/chat_template.jinja").write_text(TEMPLATE + "{{ 'a:' if add_generation_prompt }}")
    rows = [{"messages": exchange(str(number))} for number in range(40)]
    (folder / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return [*SETTINGS.split(), f"init_from={folder}/base", f"data.path={folder}/chats.jsonl"]


def exchange(question):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "ok"}]


@pytest.mark.parametrize(
    ("frozen", "tied", "cure"),
    [
        (LORA, False, CURE),
        (LORA, True, CURE),
        ("train.freeze_first_half=true", True, "train.freeze_first_half=false"),
    ],
)
def test_a_frozen_head_is_refused_and_the_cure_ends_the_answers(frozen, tied, cure, run, tmp_path):
    settings = [*command(tmp_path, tied=tied), frozen, f"run_dir={run}", "train.steps=60"]
    with pytest.raises(UserError, match=rf"end marker '<\|end\|>'.*{cure}"):
        train(*settings)
    assert not column(run, "step")
    train(*settings, cure)
    model, tokenizer = freetf.load(run)
    ids = ChatTemplate.of(model.config, tokenizer).prompt(exchange("7")[:1]) + tokenizer.encode("ok").ids
    assert (
        model(torch.tensor([ids])).logits[0, -1].softmax(0)[END] > 0.9
    )  # a frozen head gives a third at most


def test_a_marker_with_a_row_of_its_own_needs_no_cure(run, tmp_path):
    train(*command(tmp_path, twins=[]), LORA, f"run_dir={run}")


def test_the_rows_train_under_fsdp_and_through_a_resume(run, tmp_path):
    settings = [*command(tmp_path), LORA]
    sharded = [*settings, "trainer=fsdp", f"run_dir={run}", "train.stop_at=2"]
    assert CURE in launch(sharded, ranks=2).error()
    launch([*sharded, CURE], ranks=2).succeeded()
    train(f"resume={run}", "trainer=auto", "trainer.devices=1")
    train(*settings, CURE, f"run_dir={tmp_path}/unbroken")
    assert_agrees(run, tmp_path / "unbroken")
    heads = [
        freetf.load(path)[0].head.weight for path in (run, checkpoint_path(run, 4), checkpoint_path(run, 2))
    ]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[1], heads[2])
