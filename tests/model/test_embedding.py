import math

import pytest
import torch

from freetf import FEDEmbedding
from tests.tiny import tiny_model


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (2, 3, 4)])
def test_lookup_equals_the_full_matrix(shape):
    embedding, ids = FEDEmbedding(50, 24, k=8), torch.randint(50, shape)
    expected = (embedding.A.weight @ embedding.B.weight.T * math.sqrt(24))[ids]
    torch.testing.assert_close(embedding(ids), expected)
    torch.testing.assert_close(embedding.get_embedding_matrix()[ids], expected)


def test_weights_start_uniform_and_the_padding_row_stays_zero():
    embedding = FEDEmbedding(500, 64, k=32, padding_idx=3)
    for weight in (embedding.A.weight, embedding.B.weight):
        assert 0.049 < weight.abs().max() <= 0.05
    embedding(torch.tensor([3, 4])).sum().backward()
    assert not embedding.A.weight[3].any() and not embedding.A.weight.grad[3].any()
    assert embedding.A.weight.grad[4].any()


def test_size_at_50000_by_4096():
    with torch.device("meta"):
        assert round(sum(4 * p.numel() for p in FEDEmbedding(50_000, 4096).parameters()) / 1e6) == 55


@pytest.mark.parametrize("sizes", [(0, 4, 2), (4, -1, 2), (4, 4, 0), (4, 4, 2, 4)])
def test_impossible_sizes(sizes):
    with pytest.raises(ValueError, match="must be"):
        FEDEmbedding(*sizes)


def test_a_tied_head_is_the_embedding_matrix_up_to_scale():
    model = tiny_model(embedding_rank=8, tie_embeddings=True)
    features = []
    model.norm.register_forward_hook(lambda module, inputs, output: features.append(output))
    logits = model(torch.randint(40, (2, 9))).logits
    ratio = logits / (features[0] @ model.embedding.get_embedding_matrix().T)
    torch.testing.assert_close(ratio, ratio.mean().expand_as(ratio))
    assert torch.linalg.matrix_rank(logits.flatten(0, 1)) == 8
