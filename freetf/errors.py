"""The one exception that the command line prints without a traceback."""


class UserError(ValueError):
    """Bad input or a hostile environment. The message names the cause and the cure."""


class SharedError(UserError):
    """Raised on every rank of a job at once, so that only the first needs to report it."""


def gated_error(repository: str) -> UserError:
    return UserError(
        f"{repository} is gated: accept its terms on its page at huggingface.co, "
        "and log in with `hf auth login` or set HF_TOKEN."
    )
