"""`freetf compare`: a Free Transformer and its baselines, over seeds."""

import argparse
import logging
import re
import shlex
from pathlib import Path

from freetf.cli.flags import Parser, positive
from freetf.errors import UserError

log = logging.getLogger(__name__)

RESULTS, REPORT = "comparison.json", "report"
DEEPER = "baseline-deeper"
VARIANTS = {
    "free-token": ["model.free_bits_scope=token"],
    "free-sequence": ["model.free_bits_scope=sequence"],
    "baseline": ["model.latent_bits=0"],
}


def _variant(text: str) -> tuple[str, list[str]]:
    name, _, rest = text.partition(":")
    try:
        overrides = shlex.split(rest)
    except ValueError:
        overrides = []
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name) or not overrides:
        raise argparse.ArgumentTypeError(
            f"must be 'NAME:KEY=VALUE KEY=VALUE', with a name of letters, digits and _.-, not {text!r}"
        )
    return name, overrides


def _parser() -> Parser:
    parser = Parser(
        "compare",
        "For each seed, trains the Free Transformer in both free-bits scopes, its baseline, and a baseline "
        "with one more block, on identical batches; then writes their report. The same command resumes.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run; see `freetf train --help`")
    add("--out", default="runs/compare", metavar="FOLDER", help="default: %(default)s")
    add("--seeds", nargs="+", default=["0", "1", "2"], metavar="SEED", help="default: 0 1 2")
    add("--jobs", type=positive, default=1, metavar="N", help="runs to train at once")
    add(
        "--variant",
        type=_variant,
        action="append",
        default=[],
        metavar="'NAME:KEY=VALUE ...'",
        help="a further model; repeat it for more",
    )
    return parser


def run(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    # --seeds takes every word up to the next flag, so overrides that follow it end up there.
    shared = options.overrides + [word for word in options.seeds if "=" in word]
    seeds = _seeds([word for word in options.seeds if "=" not in word])
    from freetf.cli.report import check_report_folder, write_report
    from freetf.cli.run_reader import read_run
    from freetf.cli.variants import make_variant, train_variants
    from freetf.report.comparison import caveats, summarise
    from freetf.storage import check_output, write_json

    out = Path(options.out).expanduser()
    check_report_folder(out / REPORT)
    check_output(out / RESULTS, "models")
    models = _models(shared, options.variant)
    # Seed by seed, so that a sweep that is cut short still holds a whole comparison.
    variants = [
        (name, make_variant(out / f"{name}-seed{seed}", [*shared, *own, f"seed={seed}"]))
        for seed in seeds
        for name, own in models.items()
    ]
    if status := train_variants([variant for _, variant in variants], options.jobs):
        return status
    groups = write_report({v.folder: read_run(v.folder, name) for name, v in variants}, out / REPORT)
    write_json(out / RESULTS, {"overrides": shared, "models": summarise(groups), "warnings": caveats(groups)})
    print(f"Wrote {out / RESULTS}")
    return 0


def _seeds(words: list[str]) -> list[int]:
    seeds = [int(word) for word in words if re.fullmatch("[0-9]+", word)]
    if not words or len(set(seeds)) < len(words):
        raise UserError(
            f"--seeds takes different whole numbers, as in --seeds 0 1 2, not {' '.join(words)!r}."
        )
    return seeds


def _models(shared: list[str], added: list[tuple[str, list[str]]]) -> dict[str, list[str]]:
    """Each model's own overrides."""
    from freetf.cli.variants import refuse_keys
    from freetf.runs.overrides import read_run_config
    from freetf.runs.spec import make_spec

    refuse_keys(shared, seed="use --seeds", **{"model.free_bits_scope": "it trains both scopes"})
    spec, models = make_spec(read_run_config(shared)[0]), dict(VARIANTS)
    if not spec.model.latent_bits:
        raise UserError("the model has no latent to compare: set model.latent_bits above 0.")
    if spec.settings.init_from is None:
        models[DEEPER] = [*VARIANTS["baseline"], f"model.n_layers={spec.model.n_layers + 1}"]
    else:
        log.warning(f"{DEEPER} is left out: init_from has no weights for a further block.")
    for name, overrides in added:
        if name in models:
            raise UserError(f"there already is a variant {name}: choose another name.")
        refuse_keys(overrides, seed="use --seeds")
        models[name] = overrides
    return models
