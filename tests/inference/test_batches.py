import pytest
import torch

from freetf.errors import UserError
from freetf.inference.batches import as_batch, model_inputs
from tests.tiny import tiny_model

IDS = torch.tensor([[5, 6, 7, 8]])


def test_labels_are_shifted_and_targets_are_not():
    batch = as_batch({"input_ids": IDS, "labels": torch.tensor([[-100, -100, 7, 8]])})
    assert (batch["tokens"].tolist(), batch["targets"].tolist()) == ([[5, 6, 7]], [[-100, 7, 8]])
    assert as_batch({"tokens": IDS, "targets": IDS + 1})["targets"].tolist() == [[6, 7, 8, 9]]


@pytest.mark.parametrize("padding", [(2, 0), (0, 2)])
def test_padding_on_either_side_changes_nothing_even_if_it_has_labels(padding):
    model, pad = tiny_model(free_bits=0), torch.nn.functional.pad

    def loss(given):
        inputs = model_inputs(as_batch(given), model.device)
        return model(**inputs, noise=torch.full((*inputs["tokens"].shape, 6), 0.5)).loss

    padded = {"input_ids": pad(IDS, padding), "labels": pad(IDS, padding)}
    torch.testing.assert_close(loss(padded | {"attention_mask": pad(IDS > 0, padding).long()}), loss(IDS))


def test_a_target_under_padding_is_none():
    batch = as_batch({"tokens": IDS, "targets": IDS, "mask": torch.tensor([[1, 1, 0, 0]])})
    assert batch["targets"].tolist() == [[5, 6, -100, -100]]


def test_packed_documents_are_kept_apart():
    batch = as_batch({"input_ids": torch.arange(6)[None], "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])})
    assert batch["documents"].tolist() == [[1, 1, 1, 2, 2]]


@pytest.mark.parametrize(
    "given",
    [
        IDS[0],
        IDS.float(),
        [IDS, IDS],
        {"tokens": IDS},
        {"text": ["a"]},
        {"input_ids": [torch.tensor([1]), torch.tensor([2])]},
        {"input_ids": IDS, "labels": IDS[:, 1:]},
        {"input_ids": IDS, "targets": IDS},
        {"tokens": IDS, "targets": IDS, "attention_mask": IDS},
    ],
)
def test_a_batch_that_could_be_misread_is_refused(given):
    with pytest.raises(UserError, match="loader's"):
        as_batch(given)
