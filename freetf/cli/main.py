"""`freetf COMMAND`: finds the command, and turns a UserError into a message."""

import os
import signal
import sys
from pkgutil import resolve_name
from typing import NoReturn

from freetf.console import echo
from freetf.distributed import die_with_parent, exit_status, is_first_rank
from freetf.errors import SharedError, UserError

COMMANDS = {
    "train": "train a model, or resume a run",
    "prepare": "tokenize a corpus ahead of training",
    "cache": "list the prepared data with its sizes, and remove what is unused",
    "eval": "score a model on held-out text or downstream tasks",
    "generate": "continue prompts, and steer the latent",
    "codes": "show what each of a model's modes means, or give each row of a file its code",
    "runs": "list runs, with their state, score and the settings in which they differ",
    "export": "write a checkpoint, such as RUN/best, as a model folder",
    "report": "write an HTML page about one run or several",
    "compare": "train a Free Transformer and its baselines over seeds, and compare them",
    "study": "tune a Free Transformer and its baselines, and ask whether the latent wins",
    "reproduce": "run the paper's synthetic experiment, and draw its picture",
}
_FUNCTIONS = {"eval": "evaluation:run"} | {
    c: f"experiments:{c}" for c in ("report", "compare", "study", "reproduce")
}

USAGE = "\n".join(
    [
        "usage: freetf COMMAND [ARGUMENTS]\n",
        *(f"  {name:<10} {purpose}" for name, purpose in COMMANDS.items()),
        "\n`freetf COMMAND --help` lists a command's arguments, and `freetf --version` prints the version.",
    ]
)


def main(command: str | None = None) -> NoReturn:
    """Runs `command`, or the one that the first argument names."""
    arguments = sys.argv[1:]
    if command is None:
        if not arguments or arguments[0] in ("-h", "--help"):
            echo(USAGE)
            sys.exit(0 if arguments else 2)
        command, *arguments = arguments
    if "--version" in (command, *arguments[:1]):
        from importlib.metadata import version

        echo(f"freetf {version('freetf')}")
        sys.exit(0)
    die_with_parent()
    try:
        if command not in COMMANDS:
            raise UserError(f"there is no command {command!r}: choose one of {', '.join(COMMANDS)}.")
        from freetf.cli.output import set_up_logging

        set_up_logging()
        status = resolve_name("freetf.cli." + _FUNCTIONS.get(command, f"{command}:run"))(arguments)
        sys.stdout.flush()
    except UserError as error:
        shared = isinstance(error, SharedError)
        if is_first_rank() or not shared:
            echo(f"error: {error}", file=sys.stderr)
        status = exit_status(1) if shared else 1
    except KeyboardInterrupt:
        echo("interrupted", file=sys.stderr)
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as in `freetf generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
