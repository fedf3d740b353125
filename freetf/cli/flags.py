"""Argument parsing for the commands that take flags."""

import argparse
from typing import NoReturn

from freetf.errors import UserError


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line, as every other error is."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"freetf {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the arguments.")


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
