"""`freetf export`: a model as a folder of freetf, of transformers or of llama.cpp."""

import signal

from freetf.cli.flags import Parser
from freetf.console import echo
from freetf.export import DTYPES, export_model


def run(arguments: list[str]) -> int:
    parser = Parser("export", "Writes a model as freetf's model folder, or for transformers or llama.cpp.")
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a run folder, a checkpoint, RUN/best or, with --format, a model folder",
    )
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--format", choices=DTYPES, help="one that opens without freetf (default: freetf's)")
    parser.add_argument(
        "--code", type=int, metavar="K", help="with modes, the code to build in (default for gguf: all)"
    )
    parser.add_argument(
        "--strength", type=float, default=1.0, help="scales each code's distance from their mean (default: 1)"
    )
    types = "; ".join(f"for {format} {', '.join(names)}" for format, names in DTYPES.items())
    parser.add_argument("--dtype", help=f"the weights' type: {types} (default: the first)")
    options = vars(parser.parse_args(arguments))
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped export tidies up
    try:
        echo(*export_model(options.pop("checkpoint"), options.pop("folder"), **options), sep="\n")
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
