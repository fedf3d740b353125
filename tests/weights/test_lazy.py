"""Weights reach a model one at a time; and what the hub says of a gated model reaches the user."""

import weakref
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import GatedRepoError

import freetf
from freetf.data.tokenizer import load_tokenizer
from freetf.errors import UserError
from freetf.runs.checkpoints import assign_weights
from freetf.weights import folder, llama, tensors
from freetf.weights.description import read_description
from freetf.weights.loading import open_weights
from freetf.weights.pretrained import open_pretrained

FIXTURES = Path(__file__).parents[1] / "fixtures"


def watched(weights, alive):
    """Each read appends to `alive` how many of the tensors that were read still exist."""
    references = []

    def read(weight):
        references.append(weakref.ref(tensor := weight.read()))
        alive.append(sum(reference() is not None for reference in references))
        return tensor

    return {name: tensors.LazyTensor(w.shape, lambda w=w: read(w)) for name, w in weights.items()}


@pytest.mark.parametrize("model_class", [None, freetf.FreeTransformer])
@pytest.mark.parametrize("part", ["model", "checkpoints/step_000002"])
def test_a_stored_tensor_is_let_go_before_the_next_is_read(part, model_class):
    source, alive = FIXTURES / "run_v1" / part, []
    weights = watched(open_weights(source), alive)
    config = read_description(source)[0]
    model = folder.assemble(config, weights, source, model_class, dtype=torch.float64)
    assign_weights(other := freetf.FreeTransformer(config).double(), weights)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert alive == [1] * 2 * len(weights)


def test_an_import_is_calibrated_a_block_at_a_time(tmp_path, monkeypatch):
    from tests.weights.test_pretrained import write

    write(tmp_path, num_hidden_layers=6)
    alive, convert = [], llama.convert_weights
    monkeypatch.setattr(llama, "convert_weights", lambda *arguments: watched(convert(*arguments), alive))
    open_pretrained(tmp_path, 0, {"latent_bits": 4})
    assert alive == [1, *[*range(1, 8)] * 3]  # the embedding, then the seven tensors of each early block


@pytest.mark.parametrize("call", [freetf.from_pretrained, freetf.load, load_tokenizer])
def test_a_gated_repository_asks_for_a_login(monkeypatch, call):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)  # its arguments differ between releases

    for download in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{download}", refuse)
    with pytest.raises(UserError, match=r"owner/model is gated.*log in"):
        call("owner/model")
