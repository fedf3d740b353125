"""Values that change during a run. Importing this does not load torch."""


def free_bits_at(first: float, final: float | None, step: int, steps: int) -> float:
    """The KL budget in bits per token after `step` of `steps`: a line from `first` to `final`, if set."""
    return first if final is None else first + (final - first) * step / steps
