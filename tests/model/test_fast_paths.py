"""Each of the CPU's fast paths against the plain formula."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from freetf.errors import UserError
from freetf.lightning import optimizers
from freetf.lightning.parallel import wrap_blocks
from freetf.model import latent
from freetf.model.cache import KVCache
from freetf.model.lora import add_adapters
from freetf.model.ops import attention, cross_entropy, decoding, packing, pointwise, products
from freetf.model.precision import autocast
from tests.tiny import gradients, plain_formulas, tiny_model


def counted(monkeypatch, function):
    """A list that gets the first input's shape at each use of an autograd function."""
    calls, apply = [], function.apply
    monkeypatch.setattr(function, "apply", lambda *inputs: calls.append(inputs[0].shape) or apply(*inputs))
    return calls


@pytest.fixture
def onednn(monkeypatch):
    """Offers oneDNN products of any size, on any processor where it is exact, and counts them."""
    if not (torch.backends.mkldnn.is_available() and products.onednn_keeps_float32()):
        pytest.skip("needs a oneDNN that does not round to bf16")
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "ONEDNN_WORK", 1)
    monkeypatch.setattr(products, "ONEDNN_UNIT", 1)
    calls, offer = [], products._onednn
    monkeypatch.setattr(products, "_onednn", lambda: calls.append(1) or offer())
    return calls


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 4)
    monkeypatch.setattr(attention, "LENGTHS", range(100))
    return counted(monkeypatch, attention._ShortAttention)


@pytest.mark.parametrize(("rows", "length", "kv_heads"), [(2, 9, 2), (1, 8, 4), (3, 3, 1)])
def test_hand_written_kernels_equal_the_plain_formulas(monkeypatch, short_blocks, rows, length, kv_heads):
    model = tiny_model(n_kv_heads=kv_heads)
    tokens, noise = torch.randint(40, (rows, length)), torch.rand(rows, length, 6)

    def run():
        loss = model(tokens, targets=tokens, noise=noise).loss
        return loss, gradients(model, loss)

    monkeypatch.setattr(pointwise, "TILE_ROWS", 4)
    fast = run()
    plain_formulas(monkeypatch)
    torch.testing.assert_close(fast, run(), atol=1e-12, rtol=0)
    assert len(short_blocks) == model.config.n_layers


def test_a_retained_graph_gives_the_same_gradient_again(short_blocks):
    model, tokens = tiny_model(), torch.randint(40, (2, 9))
    loss, parameters = model(tokens, targets=tokens).loss, list(model.parameters())
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    torch.testing.assert_close(first, torch.autograd.grad(loss, parameters), atol=0, rtol=0)


def test_no_kernel_changes_what_a_hook_holds(short_blocks, onednn):
    model, tokens, held = tiny_model().float(), torch.randint(40, (4, 9)), []

    def keep(*tensors):
        held.extend((x.detach(), x.detach().clone()) for x in tensors if isinstance(x, torch.Tensor))

    def watch(module, inputs, output):
        keep(*inputs, output)
        if isinstance(output, torch.Tensor):
            output.register_hook(keep)

    for module in model.modules():
        module.register_forward_hook(watch)
    model(tokens, targets=tokens).loss.backward()
    assert short_blocks and onednn and len(held) > 100
    assert all(torch.equal(*pair) for pair in held)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("variant", [{}, {"latent_groups": 2, "embedding_rank": 8, "tie_embeddings": True}])
def test_torch_func_gives_each_samples_gradient(short_blocks, onednn, variant):
    model, tokens, noise = tiny_model(**variant).float(), torch.randint(40, (2, 1, 9)), torch.rand(2, 1, 9, 6)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(weights, tokens, noise):
        return torch.func.functional_call(model, weights, (tokens, tokens), {"noise": noise}).loss

    expected = gradients(model, model(tokens[1], tokens[1], noise=noise[1]).loss)
    torch.testing.assert_close(torch.func.grad(loss)(weights, tokens[1], noise[1]), expected)
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, tokens, noise)
    torch.testing.assert_close({name: gradient[1] for name, gradient in each.items()}, expected)


def test_a_second_derivative_that_would_be_wrong_is_refused():
    model, tokens = tiny_model(), torch.randint(40, (2, 9))
    with pytest.raises(UserError, match=r"torch\.func"):
        torch.autograd.grad(model(tokens, tokens).loss, model.head.weight, create_graph=True)


@pytest.mark.parametrize(("rows", "draws"), [(1, 1), (3, 1), (3, 4), (40, 1)])
def test_decoding_kernels_equal_the_plain_formulas(monkeypatch, rows, draws):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    model = tiny_model(vocab_size=41, qkv_bias=True, mlp_bias=True, rope_scaling=scaling)
    tokens, codes = torch.randint(40, (rows, 7)), torch.randint(64, (rows * draws, 7))
    mask = torch.arange(4) >= torch.arange(rows).unsqueeze(1) % 3

    @torch.no_grad()
    def run():
        cache = KVCache(7)
        logits = [model(tokens[:, :4], codes=codes[:, :4], mask=mask, cache=cache, draws=draws).logits]
        for i in range(4, 7):
            logits.append(model(tokens[:, [i]], codes=codes[:, [i]], cache=cache, draws=draws).logits)
        return logits

    fast = run()
    plain_formulas(monkeypatch)
    torch.testing.assert_close(fast, run(), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"latent_groups": 2, "embedding_rank": 8, "tie_embeddings": True},
        {"qkv_bias": True, "out_bias": True, "mlp_bias": True},
        {"qk_norm": True, "nope_layers": [2]},
    ],
)
def test_onednn_gives_the_loss_and_gradient_of_float64(monkeypatch, onednn, variant):
    monkeypatch.setattr(cross_entropy, "chunk_tokens", lambda *_: 7)
    monkeypatch.setattr(latent, "CPU_TILE", (5, 16))
    model, tokens, noise = tiny_model(**variant), torch.randint(40, (4, 9)), torch.rand(4, 9, 6)

    def run():
        loss = model(tokens, targets=tokens, noise=noise).loss
        with torch.no_grad():
            logits = model(tokens, noise=noise).logits
        return loss, logits, gradients(model, loss)

    exact = run()
    assert not onednn
    model.float()
    torch.testing.assert_close(run(), exact, atol=2e-5, rtol=1e-4, check_dtype=False)
    assert onednn


def test_the_backward_pass_may_run_under_a_flop_counter_or_autocast(onednn, short_blocks):
    model, tokens, noise = tiny_model().float(), torch.randint(40, (4, 9)), torch.rand(4, 9, 6)

    def run(context):
        loss = model(tokens, targets=tokens, noise=noise).loss
        with context:
            return gradients(model, loss)["blocks.0.attention.query.weight"]

    expected = run(nullcontext())
    assert (run(torch.autocast("cpu", torch.bfloat16)) - expected).norm() < 0.05 * expected.norm()
    wrap_blocks(model, recompute=True)
    torch.testing.assert_close(run(FlopCounterMode(display=False)), expected)
    assert onednn and short_blocks


STORED = {
    "by rows": lambda rows, columns: torch.randn(rows, columns),
    "by columns": lambda rows, columns: torch.randn(columns, rows).T,
    "with gaps": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, ::2],
    "repeated": lambda rows, columns: torch.randn(columns).expand(rows, -1),
}


@pytest.mark.parametrize("left", STORED)
@pytest.mark.parametrize("right", STORED)
@pytest.mark.parametrize(("rows", "columns"), [(64, 96), (96, 64)])  # torch keeps small ones from oneDNN
def test_onednn_multiplies_matrices_however_they_are_stored(onednn, left, right, rows, columns):
    x, weight = STORED[left](rows, 32).requires_grad_(), STORED[right](columns, 32).requires_grad_()
    upstream = STORED[left](rows, columns)
    found, expected = (
        (product, torch.autograd.grad(product, (x, weight), upstream))
        for product in (products.linear(x, weight), x.double() @ weight.double().T)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, check_dtype=False)
    assert len(onednn) == 3


def test_onednn_multiplies_stacks_in_float32_and_leaves_torchs_precision_as_it_was(onednn):
    base, a, b = torch.randn(64, 1), torch.randn(3, 64, 96), torch.randn(3, 128, 96).mT
    setting = torch.backends.mkldnn.matmul.fp32_precision
    exact, total = a.double() @ b.double(), torch.ones(64, 128)
    products.add_product(total, a[0], b[0])
    found = products.matmul(a, b), products.baddbmm(base, a, b, beta=2, alpha=0.5), total
    expected = exact, 2 * base + exact / 2, 1 + exact[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, check_dtype=False)
    with pytest.raises(RuntimeError):
        products.matmul(a, a)
    assert len(onednn) == 4 and torch.backends.mkldnn.matmul.fp32_precision == setting
    assert torch.get_float32_matmul_precision() == "highest"


def test_texts_of_many_lengths_give_onednn_few_shapes(monkeypatch, onednn):
    shapes = counted(monkeypatch, products._OneDNNLinear)
    x, weight, bias = torch.randn(1024, 8), torch.randn(5, 8), torch.randn(5)
    for rows in range(256, 1024):
        torch.testing.assert_close(products.linear(x[:rows], weight, bias), F.linear(x[:rows], weight, bias))
    assert len(shapes) == 768 and len(set(shapes)) == 8


@pytest.mark.parametrize("rows", [4, 7, 32])
def test_onednn_takes_a_decoding_steps_rows(monkeypatch, onednn, rows):
    monkeypatch.setattr(products, "_by_slices", None)
    x, weight, bias = torch.randn(rows, 3, 256)[:, -1:], torch.randn(301, 256) / 16, torch.randn(301)
    with torch.inference_mode():
        torch.testing.assert_close(products.linear(x, weight, bias), F.linear(x, weight, bias))


def test_a_frozen_weight_costs_no_product(onednn):
    x, weight = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 8)
    products.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))
    assert len(onednn) == 2


def test_onednn_yields_to_autocast_and_to_torchs_switch(monkeypatch, onednn):
    x, weight = torch.randn(40, 8), torch.randn(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert products.linear(x, weight).dtype == torch.bfloat16
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert torch.equal(products.linear(x, weight), F.linear(x, weight))
    assert not onednn


@pytest.mark.parametrize("shape", [(16, 16), (16, 48), (48, 16)])
def test_onednn_orthogonalises_as_float64_does(onednn, shape):
    matrices = torch.randn(3, *shape)
    exact = optimizers.orthogonalise(matrices.double())
    torch.testing.assert_close(optimizers.orthogonalise(matrices).double(), exact, atol=1e-4, rtol=0)
    assert onednn


def test_training_in_bf16_uses_the_kernels_and_is_as_close_to_float64_as_the_plain_formulas(
    monkeypatch, short_blocks
):
    model, tokens = tiny_model(), torch.randint(40, (4, 16))
    codes = torch.randint(64, tokens.shape)

    def gradient(precision):
        with autocast(tokens.device, precision):
            loss = model(tokens, targets=tokens, codes=codes).loss
        found = torch.autograd.grad(loss, list(model.blocks.parameters()))
        return torch.cat([part.flatten() for part in found]).double()

    exact = gradient("fp32")
    model.float()
    fast = gradient("bf16")
    assert len(short_blocks) == 2 * model.config.n_layers
    plain_formulas(monkeypatch)
    assert (fast - exact).norm() < 2 * (gradient("bf16") - exact).norm() < 0.2 * exact.norm()


@pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="needs FBGEMM")
@torch.no_grad()
def test_packing_takes_only_weights_that_it_keeps_exactly():
    precise, x, bias = torch.randn(256, 256) / 10, torch.randn(3, 1, 256), torch.randn(256)
    published, vast = precise.bfloat16().float(), (precise * 1e6).bfloat16().float()
    packing.pack([precise, published, vast, bias])
    assert [packing.packed_linear(x, w) is not None for w in (precise, published, vast)] == [
        False,
        True,
        False,
    ]
    expected = F.linear(x.double(), published.double(), bias.double()).float()
    published.zero_()  # so that only its copy can give the result
    torch.testing.assert_close(products.linear(x, published, bias), expected)


@pytest.mark.parametrize("prompt", [1, 5])
@pytest.mark.parametrize(
    ("settings", "lora_from", "fused"),
    [
        ({"latent_bits": 0, "qkv_bias": True, "out_bias": True, "mlp_bias": True, "norm_eps": 0.5}, None, 3),
        ({"latent_bits": 0, "n_kv_heads": 4, "head_dim": 12, "tie_embeddings": False}, None, 3),
        ({"latent_bits": 0, "qk_norm": True}, None, 0),
        ({"latent_bits": 0, "nope_layers": [1]}, None, 2),
        ({"latent_bits": 0}, 1, 1),
        ({"latent_bits": 2, "latent_posterior": "exact"}, None, 3),
        ({"embedding_rank": 8, "tie_embeddings": True}, None, 2),
        ({"latent_init": "plain"}, None, 3),
        ({"latent_residual": True}, None, 2),
    ],
)
@torch.no_grad()
def test_a_model_prepared_for_decoding_gives_the_same_logits(monkeypatch, settings, lora_from, fused, prompt):
    monkeypatch.setattr(packing, "MIN_WEIGHTS", 1)
    model = tiny_model(**settings)
    if lora_from:
        add_adapters(model, 2, None, 0, lora_from)
        model.blocks[2].feed_forward.down.lora.up += 0.1
    prepared = model.bfloat16().float().eval()
    exact = copy.deepcopy(prepared).double()
    decoding.prepare_for_decoding(prepared)
    assert sum(isinstance(block, decoding.DecodingBlock) for block in prepared.blocks) == fused
    tokens, codes = torch.randint(40, (3, prompt + 3)), torch.randint(4, (3, 1))
    padding = torch.arange(prompt) >= torch.tensor([[0], [prompt // 2], [0]])

    def logits(model, mask):
        cache, found = KVCache(prompt + 3), []
        for piece in tokens.split([prompt, 1, 1, 1], 1):
            given = codes.expand_as(piece) if model.config.latent_bits else None
            found.append(model(piece, mask=None if found else mask, cache=cache, codes=given).logits[:, -1])
        return torch.stack(found).float()

    for mask in (None, padding):
        torch.testing.assert_close(logits(prepared, mask), logits(exact, mask), atol=1e-4, rtol=1e-4)
