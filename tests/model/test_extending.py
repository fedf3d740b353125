"""A user's own blocks and models: how they start, and how they are stored."""

import copy
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models
from torch import nn

import freetf
from freetf import Block, FreeTransformer, FreeTransformerConfig
from freetf.errors import UserError
from freetf.weights.description import stored_class
from freetf.weights.folder import class_name

CONFIG = FreeTransformerConfig(vocab_size=8, d_model=8, n_layers=2, n_heads=2, d_ff=8, latent_bits=2)
TOKENS = torch.tensor([[1, 5, 2, 7]])


class Gated(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gain = nn.Parameter(torch.full((config.d_model,), 0.5))
        self.mix = nn.Linear(config.d_model, config.d_model)
        self.register_buffer("offset", torch.randn(config.d_model))
        self.register_buffer("ramp", torch.arange(config.d_model) / 10, persistent=False)
        nn.init.zeros_(self.feed_forward.down.weight)

    def forward(self, x, context, source=None):
        return super().forward(x, context, source) * self.gain + self.mix(x) * self.ramp + self.offset


class GatedModel(FreeTransformer):
    block_class = Gated


class Larger(GatedModel):
    def __init__(self, config, width=1):
        super().__init__(config)
        self.probe = nn.Linear(config.d_model, width)
        self.again = self.probe
        self.register_buffer("steps", torch.arange(width), persistent=False)
        nn.init.zeros_(self.blocks[1].attention.out.weight)


class Plain(FreeTransformer):
    def __init__(self, config):
        super().__init__(config)


def patched(config, kind=FreeTransformer):
    model = kind(config)
    model.blocks[1] = Gated(config, 1)
    return model


FACTORIES = [GatedModel, partial(Larger, width=3), patched, partial(patched, kind=Plain)]


def tensors(model):
    return dict(model.state_dict()) | dict(model.named_buffers())


def started(factory, seed):
    with torch.device("meta"):
        model = factory(CONFIG)
    for tensor in tensors(model.to_empty(device="cpu")).values():
        tensor.fill_(77)
    model.initialise(seed)
    return model


def logits(model):
    return model(TOKENS, codes=TOKENS % 4).logits


@pytest.mark.parametrize("factory", FACTORIES)
def test_what_init_sets_is_kept_and_follows_from_the_seed(factory):
    before = torch.get_rng_state()
    model = started(factory, 3)
    assert torch.equal(torch.get_rng_state(), before)
    for block in (model.blocks[1], factory(CONFIG).blocks[1]):
        assert (block.gain == 0.5).all() and not block.feed_forward.down.weight.any()
        assert torch.equal(block.ramp, torch.arange(8) / 10)
    assert all(tensor.abs().max() < 10 for tensor in tensors(model).values())
    twin, other = copy.deepcopy(factory(CONFIG)), started(factory, 4)
    twin.initialise(3)
    torch.testing.assert_close(tensors(twin), tensors(model), rtol=0, atol=0)
    assert not torch.equal(other.blocks[1].mix.weight, model.blocks[1].mix.weight)
    stock = started(FreeTransformer, 3)
    assert torch.equal(stock.blocks[1].attention.query.weight, model.blocks[1].attention.query.weight)
    assert type(model.encoder.block) is Block


def test_a_models_own_init_has_the_last_word():
    model = started(partial(Larger, width=3), 0)
    assert not model.blocks[1].attention.out.weight.any() and model.blocks[0].attention.out.weight.any()
    assert model.steps.tolist() == [0, 1, 2]
    assert not torch.equal(model.blocks[0].offset, model.blocks[1].offset)


def test_a_block_class_is_initialised_a_part_at_a_time():
    model, seen, most = GatedModel(CONFIG), [], []

    def assign(target, whole):
        seen.append(weakref.ref(whole))
        most.append(sum(ref() is not None for ref in seen))

    model.initialise(0, assign)
    assert max(most) <= len(tensors(model.blocks[1]))


def test_a_tensor_that_no_init_made_is_refused():
    model = FreeTransformer(CONFIG)
    model.blocks[0].register_buffer("late", torch.ones(2))
    with pytest.raises(UserError, match=r"blocks\.0\.late has no initial value"):
        model.initialise(0)


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_folder_opens_only_with_its_class(factory, tmp_path):
    model = factory(CONFIG)
    model.blocks[1].offset += 1
    freetf.save(model, Tokenizer(models.BPE()), tmp_path)
    assert stored_class(tmp_path) == class_name(model)
    with pytest.raises(UserError, match=r"test_extending\.\w+.*model_class="):
        freetf.load(tmp_path)
    loaded, _ = freetf.load(tmp_path, model_class=factory)
    assert torch.equal(logits(loaded), logits(model))


def test_the_stock_model_names_no_class(tmp_path):
    freetf.save(FreeTransformer(CONFIG), Tokenizer(models.BPE()), tmp_path)
    assert stored_class(tmp_path) is None


def test_a_stored_custom_folder_opens():
    model, _ = freetf.load(Path(__file__).parents[1] / "fixtures/custom_model_v2", model_class=GatedModel)
    assert logits(model).sum().item() == pytest.approx(8.52545, abs=1e-4)


def test_built_in_weights_are_those_of_the_first_release():
    weights = started(FreeTransformer, 3).state_dict()
    pinned = {
        "embedding.weight": -0.1239621,
        "blocks.1.attention.out.weight": 0.1663142,
        "encoder.block.attention.query_focus": 0.0848472,
        "mapper.logit_projection.weight": -0.052598,
        "table.weight": -0.6373232,
    }
    assert {name: weights[name].flatten()[-1].item() for name in pinned} == pytest.approx(pinned, abs=1e-6)
