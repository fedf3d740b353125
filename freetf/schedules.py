"""Values that change during a run. Importing this does not load torch."""


def ramp(first: float, final: float | None, step: int, steps: int) -> float:
    """The KL budget or floor after `step` of `steps`: a line from `first` to `final`, if that is set."""
    return first if final is None else first + (final - first) * step / steps
