from collections import Counter

import pytest

from freetf.data.order import MIXTURE_PERIOD, SampleOrder, permute


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 1000])
def test_permute_is_a_permutation(n):
    assert sorted(permute(i, n, key=5) for i in range(n)) == list(range(n))


def test_order_is_well_mixed_at_any_size():
    order = SampleOrder([10**12], [1.0])
    tenths = Counter(order(i, seed=0)[1] // 10**11 for i in range(2000))
    assert all(150 < tenths[tenth] < 250 for tenth in range(10))


def test_mixture_keeps_its_weights_and_each_pass_whole():
    sizes = [7, 50]
    order = SampleOrder(sizes, [3, 1])
    samples = [order(i, seed=0) for i in range(MIXTURE_PERIOD + 400)]
    assert Counter(source for source, _ in samples[:40]) == {0: 30, 1: 10}
    for source, size in enumerate(sizes):
        windows = [window for s, window in samples if s == source]
        passes = [windows[i : i + size] for i in range(0, len(windows) - size, size)]
        assert all(sorted(one) == list(range(size)) for one in passes)
        assert passes[0] != passes[1]
