"""`freetf reproduce`: the paper's synthetic experiment."""

from pathlib import Path
from typing import Any

from freetf.cli.flags import Parser, positive
from freetf.cli.output import print_table
from freetf.errors import UserError

# Each run's folder, the override that defines it, and those that the user's may replace.
VARIANTS = (
    ("baseline", ["model.latent_bits=0"]),
    ("kappa-1_64", ["model.free_bits=0.015625"]),
    # Aimed attention finds the noise first; unaimed, the encoder settles on the run's position.
    (
        "kappa-1_8",
        [
            "model.free_bits=0.125",
            "model.free_bits_scope=sequence",
            "model.latent_focus=0",
            "train.steps=1800",
        ],
    ),
    ("kappa-1", ["model.free_bits=1"]),
    ("kappa-8", ["model.free_bits=8"]),
)
RESULTS, PICTURE = "synthetic.json", "synthetic.png"


def _parser() -> Parser:
    parser = Parser(
        "reproduce",
        "Trains on the paper's synthetic task at four budgets and with no latent, measures what shared "
        "latents fix, and draws the picture. The same command resumes.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run; see `freetf train --help`")
    add("--out", default="runs/synthetic", metavar="FOLDER", help="default: %(default)s")
    add("--jobs", type=positive, default=1, metavar="N", help="runs to train at once")
    return parser


def run(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    from freetf.cli.drawings import check_drawing, write_drawing
    from freetf.cli.variants import make_variant, refuse_keys, train_variants
    from freetf.inference.probes import run_starts, task_entropy
    from freetf.report.picture import draw_picture
    from freetf.storage import check_output, write_json

    out = Path(options.out).expanduser()
    refuse_keys(options.overrides, **{"model.free_bits": "it sweeps the budget itself"})
    check_drawing(out / PICTURE)
    check_output(out / RESULTS, "entropy_per_sequence")
    variants = [
        make_variant(out / name, ["experiment=synthetic", *usual, *options.overrides, own])
        for name, (own, *usual) in VARIANTS
    ]
    if any(variant.spec.settings.data.source != "synthetic" for variant in variants):
        raise UserError("this command measures the synthetic task: for other data, use `freetf compare`.")
    if not any(variant.spec.model.latent_bits for variant in variants):
        raise UserError("the baseline is trained anyway: leave out model.latent_bits=0.")
    if status := train_variants(variants, options.jobs):
        return status

    rows, entropy = [_measure(variant.folder) for variant in variants], task_entropy()
    _print(rows, entropy)
    write_json(out / RESULTS, {"entropy_per_sequence": entropy, "runs": rows})
    for row in rows:
        row["samples"] = {
            kind: [[(text, bool(run_starts(text))) for text in group] for group in groups]
            for kind, groups in row["samples"].items()
        }
    write_drawing(out / PICTURE, draw_picture(rows))
    print(f"Wrote {out / RESULTS} and {out / PICTURE}")
    return 0


def _measure(folder: Path) -> dict[str, Any]:
    from freetf.cli.run_reader import read_run
    from freetf.data.synthetic import LENGTH
    from freetf.inference.probes import synthetic_agreement
    from freetf.weights.loading import load_for_sampling

    run = read_run(folder)
    if "nll" not in run.figures:
        raise UserError(f"the metrics of {folder} hold no validation: remove the folder to train it again.")
    kappa = run.budget(run.step) if run.has_latent else None
    per_sequence = run.has_latent and run.settings["model.free_bits_scope"] == "sequence"
    return {
        "name": folder.name,
        "title": _title(kappa) + " (mean)" * per_sequence,
        "free_bits": kappa,
        "step": run.step,
        "nll_per_sequence": run.figures["nll"] * LENGTH,
        "ce_per_sequence": run.figures["ce"] * LENGTH,
        "kl_bits": run.figures["kl_bits"],
    } | synthetic_agreement(*load_for_sampling(folder))


def _title(kappa: float | None) -> str:
    if kappa is None:
        return "no latent"
    amount = f"1/{1 / kappa:g}" if 0 < kappa < 1 and (1 / kappa).is_integer() else f"{kappa:g}"
    return f"κ = {amount} bit{'s' * (kappa > 1)}"


def _print(rows: list[dict[str, Any]], entropy: float) -> None:
    def shares(row: dict[str, Any], *names: str) -> str:
        return " / ".join("-" if row[name] is None else f"{row[name]:.2f}" for name in names)

    print_table(
        "The synthetic task",
        ["budget", "nll", "ce", "kl_bits", "well-formed", "position", "noise"],
        [
            [
                row["title"].removeprefix("κ = "),
                f"{row['nll_per_sequence']:.2f}",
                "-" if row["free_bits"] is None else f"{row['ce_per_sequence']:.2f}",
                f"{row['kl_bits']:.3f}",
                shares(row, "well_formed"),
                shares(row, "same_position", "different_position"),
                shares(row, "same_noise", "different_noise"),
            ]
            for row in rows
        ],
    )
    print(
        f"nll and ce are in nats a sequence; the task's entropy is {entropy:.2f}.\n"
        "ce is no likelihood, as its latents have seen the sequence: compare runs by nll.\n"
        "position and noise: agreement between samples with the same / different latents."
    )
