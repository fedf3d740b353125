"""pass@k: the chance that at least one of k tries solves a row."""

import math
import statistics
from collections.abc import Sequence


def pass_at_k(tries: int, passed: int, k: int) -> float:
    """The unbiased estimate for a row that `passed` of its `tries`."""
    return 1 - math.comb(tries - passed, k) / math.comb(tries, k)


def pass_rates(rows: Sequence[Sequence[float]]) -> dict[str, float]:
    """From each row's outcome in each try, 0 or 1: pass@1, 2, 4, ... and all tries, with standard errors."""
    tries, rates = len(rows[0]), {}
    for k in sorted({tries, *(2**power for power in range(tries.bit_length()))}):
        estimates = [pass_at_k(tries, int(sum(row)), k) for row in rows]
        rates[f"pass@{k}"] = statistics.fmean(estimates)
        if len(rows) > 1:
            rates[f"pass@{k}_stderr"] = statistics.stdev(estimates) / math.sqrt(len(rows))
    return rates
