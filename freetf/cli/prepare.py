"""`freetf prepare`."""

from freetf.runs.overrides import TrainKeys, print_help, read_run_config, wants_help
from freetf.terminal import echo

USAGE = """usage: freetf prepare [KEY=VALUE ...]

Tokenizes the data that `freetf train` would read with the same arguments, on all cores."""


def run(arguments: list[str]) -> int:
    if wants_help(arguments):
        print_help(USAGE, "train", TrainKeys, ["experiment", "data"], arguments)
        return 0
    settings, _ = read_run_config(arguments)
    from freetf.runs.spec import make_spec

    echo(make_spec(settings).prepare_data().describe())
    return 0
