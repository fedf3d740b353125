"""The rows of `summarise` as text, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from freetf.runs.ranking import RANK_NOTE, UNRANKED_NOTE, UNSCORED_NOTE, with_error

Row = Mapping[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def tables(rows: Sequence[Row]) -> list[Table]:
    return [_likelihood(ranked(rows)), _validation(rows)]


def ranked(rows: Sequence[Row]) -> list[Row]:
    """Best first. Those without a rank follow, in their own order."""
    first = sorted((row for row in rows if row["rank"]), key=lambda row: row["bound"]["tightest"]["mean"])
    return first + [row for row in rows if not row["rank"]]


def _likelihood(rows: Sequence[Row]) -> Table:
    differences = [row["difference"] for row in rows if row["difference"]]
    several_texts = any(row["bound"]["text"] > 1 for row in rows if row["bound"])
    other = "baseline" if any(row["bound"]["name"] == "exact" for row in rows if row["rank"]) else "best"

    def cells(row: Row) -> dict[str, str | None]:
        bound, difference = row["bound"], row["difference"]
        return {
            "model": row["label"],
            "rank": row["rank"] and str(row["rank"]),
            "seeds": str(len(row["seeds"])),
            "text": str(bound["text"]) if bound and several_texts else None,
            "tokens": bound and f"{bound['tokens']:,}",
            "pf_nll": bound and with_error(bound["tightest"]),
            f"pf_nll - {other}": difference and with_error(difference["tightest"], "+.4f"),
        }

    notes = [
        "pf_nll is exact for a baseline, and the particle filter's upper bound for a model with a latent."
    ]
    if differences:
        notes += [RANK_NOTE, f"Differences are from “{differences[0]['from']}”, and are paired by window."]
        if all(difference["error"] == "windows and seeds" for difference in differences):
            notes.append("Their errors cover both the text and the seeds.")
        else:
            notes.append("Where a model has one seed, the error leaves out the luck of its training.")
    if several_texts:
        notes.append("Figures compare only between models with the same number under text.")
    if len(rows) > 1 and not all(row["rank"] for row in rows):
        notes.append(UNRANKED_NOTE)
    if not all(row["bound"] for row in rows):
        notes.append(UNSCORED_NOTE)
    return _table("Likelihood of held-out text, in nats per token", [cells(row) for row in rows], notes)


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

    notes = ["With a latent, nll and bits_per_byte are loose upper bounds, so they rank no models."]
    if any(len(row["seeds"]) > 1 for row in rows):
        notes.append("Here ± is the standard deviation over seeds.")
    return _table("The last validation, size and speed", [cells(row) for row in rows], notes)


def _number(value: Mapping[str, Any] | None, style: str) -> str | None:
    return None if value is None else with_error({"mean": value["mean"], "stderr": value["std"]}, style)


def _table(title: str, rows: list[dict[str, str | None]], notes: list[str]) -> Table:
    """Without the columns that hold nothing."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] or "-" for name in header] for row in rows], notes)
