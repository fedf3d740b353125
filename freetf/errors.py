"""The exceptions that the command line prints without a traceback."""


class UserError(ValueError):
    """Bad input or a hostile environment. The message names the cause and the cure."""


class SharedError(UserError):
    """Raised on every rank of a job at once, so that only the first needs to report it."""
