"""The rows of `summarise` as text, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Row = Mapping[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def tables(rows: Sequence[Row]) -> list[Table]:
    return [_likelihood(ranked(rows)), _validation(rows)]


def ranked(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["rank"] or len(rows) + 1)


def _likelihood(rows: Sequence[Row]) -> Table:
    differences = [row["difference"] for row in rows if row["difference"]]
    bounds = [row["bound"] for row in rows if row["bound"]]
    other = "baseline" if any(bound["name"] == "exact" for bound in bounds) else "best"

    def cells(row: Row) -> dict[str, str | None]:
        bound, difference = row["bound"], row["difference"]
        return {
            "model": row["label"],
            "rank": str(row["rank"]) if row["rank"] and len(rows) > 1 else None,
            "seeds": str(len(row["seeds"])),
            "tokens": bound and bound["tokens"] and f"{bound['tokens']:,}",
            "nll": bound and f"{bound['nll']['mean']:.4f}",
            "tightest bound": bound and f"{bound['tightest']['mean']:.4f} ({bound['name']})",
            f"nll - {other}": difference and _number(difference["nll"], "+.4f", "stderr"),
            f"bound - {other}": difference and _number(difference["tightest"], "+.4f", "stderr"),
        }

    notes = ["Lower is better. A baseline's nll is exact; with a latent it is a loose upper bound."]
    if any(bound["filtered"] for bound in bounds):
        notes.append(
            "pf_nll is the particle filter's tighter bound. The filter scores fewer tokens than a "
            "validation, and the nll beside it is over those same tokens."
        )
    if any(bound["name"] == "nll" for bound in bounds):
        notes.append(
            "Where the bound is nll, a run has no result from the particle filter, and the latent may look "
            "worse than it is: `freetf eval checkpoint=RUN particles=16` gives the tighter bound."
        )
    if len(rows) > 1 and rows[0]["rank"]:
        notes.append(f"The rank goes by {_RANKS[rows[0]['ranked_by']]}.")
    if differences:
        notes.append(f"Differences are from “{differences[0]['from']}”, seed by seed, ± one standard error.")
    for method, meaning in _ERRORS.items():
        labels = [row["label"] for row in rows if row["difference"] and row["difference"]["error"] == method]
        if labels:
            which = "Here" if len(labels) == len(differences) else f"For “{'”, “'.join(labels)}”"
            notes.append(f"{which} {meaning}")
    return _table("Likelihood of held-out text, in nats per token", [cells(row) for row in rows], notes)


_RANKS = {
    "pf_nll": "the tightest bound",
    "difference": "each model's tightest difference from the baseline",
    "nll": "the last validation's nll, as the filter has not scored one text for all runs",
    "bits_per_byte": "bits_per_byte, as the tokenizers differ",
}
_ERRORS = {
    "windows and seeds": "they are paired by window, and the error covers both the text and the seeds.",
    "windows": "they are paired by window; with one seed, the error covers the text and not the training.",
    "seeds": "they are of the last validation's nll, whose windows are not kept: the error covers"
    " the seeds and not the text.",
    "unpaired": "they are of the last validation's nll, whose windows are not kept: the error is that of two "
    "unpaired means, which is too wide for the text, and leaves out the training.",
}


def _validation(rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> dict[str, str | None]:
        return {
            "model": row["label"],
            "step": row["step"] and f"{row['step']:,}",
            **{name: _number(row[name], ".4f") for name in ("nll", "bits_per_byte")},
            **{name: _number(row[name], ".3f") for name in ("kl_bits", "latent_gain")},
            "reach": _number(row["reach"], ".1f"),
            "parameters": f"{row['parameters']:,}",
            "tokens/s": row["tokens_per_s"] and f"{row['tokens_per_s']['mean']:,.0f}",
        }

    notes = ["Here ± is the standard deviation over seeds."] * any(len(row["seeds"]) > 1 for row in rows)
    return _table("The last validation, size and speed", [cells(row) for row in rows], notes)


def _number(value: Mapping[str, Any] | None, style: str, error: str = "std") -> str | None:
    if value is None:
        return None
    return f"{value['mean']:{style}}" + (
        "" if value[error] is None else f" ± {value[error]:{style.lstrip('+')}}"
    )


def _table(title: str, rows: list[dict[str, str | None]], notes: list[str]) -> Table:
    """Without the columns that hold nothing."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] or "-" for name in header] for row in rows], notes)
