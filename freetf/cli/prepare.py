"""`freetf prepare`."""

from freetf.cli.help import print_train_help, wants_help
from freetf.cli.paths import check_paths
from freetf.console import echo
from freetf.distributed import is_first_rank
from freetf.runs.settings import as_settings

USAGE = """usage: freetf prepare [--config FILE] [KEY=VALUE ...]

Tokenizes the data that `freetf train` would read with the same arguments, on all cores.
Under srun or torchrun, all tasks share the work."""


def run(arguments: list[str]) -> int:
    if wants_help(arguments):
        print_train_help(USAGE, ["experiment", "data"], arguments)
        return 0
    settings = as_settings(arguments)
    check_paths(settings)
    from freetf.runs.spec import make_spec

    spec = make_spec(settings)
    corpus = spec.prepare_data()
    spec.settled(corpus)  # refuses a vocabulary or a length that does not suit the data
    if is_first_rank():
        echo(corpus.describe())
    return 0
