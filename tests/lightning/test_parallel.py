from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from freetf import generate
from freetf.data.tokenizer import byte_tokenizer
from freetf.lightning import parallel
from freetf.lightning.parallel import compile_block, wrap_blocks
from tests.tiny import gradients, tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_compile_once_for_each_kind_and_keep_their_gradients(recompute):
    torch._dynamo.reset()
    model, counter = tiny_model(n_layers=6, vocab_size=257), CompileCounterWithBackend("aot_eager")
    batches = [
        {"tokens": (x := torch.randint(40, (2, 9))), "targets": x, "noise": torch.rand(2, 9, 6)}
        for _ in "abc"
    ]
    expected = [gradients(model, model(**batch).loss) for batch in batches]
    wrap_blocks(model, recompute=recompute, compiler=partial(compile_block, backend=counter))
    for batch, wanted in zip(batches, expected, strict=True):
        torch.testing.assert_close(gradients(model, model(**batch).loss), wanted)
        generate(model, byte_tokenizer(), "a", max_new_tokens=3)
    assert counter.frame_count == 3  # plain, injection and encoder


def test_activation_checkpointing_saves_less_and_changes_nothing():
    model, tokens, noise = tiny_model(), torch.randint(40, (2, 9)), torch.rand(2, 9, 6)

    def run():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            loss = model(tokens, targets=tokens, noise=noise).loss
        return sum(saved), gradients(model, loss)

    before, expected = run()
    wrap_blocks(model, recompute=True)
    after, found = run()
    assert after < before / 4
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_block_that_no_gradient_reaches_is_not_checkpointed():
    torch._dynamo.reset()
    model, tokens, noise = tiny_model(n_layers=4), torch.randint(40, (2, 9)), torch.rand(2, 9, 6)
    for part in (model.embedding, *model.blocks[:2], model.blocks[3]):
        part.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(model(tokens, tokens, noise=noise).loss, trained)
    checkpointed = []

    def compiler(run):
        compiled = compile_block(run, backend="aot_eager")

        def spy(block, *args):
            if run is parallel._recomputed:
                checkpointed.append(block)
            return compiled(block, *args)

        return spy

    wrap_blocks(model, recompute=True, compiler=compiler)
    found = torch.autograd.grad(model(tokens, tokens, noise=noise).loss, trained)
    torch.testing.assert_close(found, expected)
    assert checkpointed == [model.encoder.block, *model.blocks[2:]]
