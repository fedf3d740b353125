"""`freetf prepare`."""

from freetf.cli.help import print_train_help, wants_help
from freetf.config.loading import read_run_config
from freetf.console import echo
from freetf.distributed import is_first_rank
from freetf.runs.preflight import check_paths

USAGE = """usage: freetf prepare [--config FILE] [KEY=VALUE ...]

Tokenizes the data that `freetf train` would read with the same arguments, on all cores.
Under srun or torchrun, all tasks share the work."""


def run(arguments: list[str]) -> int:
    if wants_help(arguments):
        print_train_help(USAGE, ["experiment", "data"], arguments)
        return 0
    settings, _ = read_run_config(arguments)
    check_paths(settings)
    from freetf.runs.spec import make_spec

    corpus = make_spec(settings).prepare_data()
    if is_first_rank():
        echo(corpus.describe())
    return 0
