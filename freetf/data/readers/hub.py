"""Reading from the Hugging Face hub over many hours: at one revision, and through its outages."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from freetf.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 3600  # seconds of waiting, for one file
_FIRST_WAIT, _LONGEST_WAIT = 2, 60
_PREFIX = "hf://datasets/"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since the hub's client has had three HTTP libraries.
_NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "ChunkedEncodingError"}


class OutageError(UserError):
    """The hub failed in a way that may pass."""


def patiently(action: Callable[[], T]) -> T:
    """Repeats `action` while it meets an outage."""
    waited, wait = 0, _FIRST_WAIT
    while True:
        try:
            return action()
        except OutageError as error:
            if waited >= PATIENCE:
                raise UserError(
                    f"{error} It has failed for {PATIENCE // 60} minutes. The files that were read are kept, "
                    "so run the same command again later."
                ) from error
            log.warning(f"{error} Trying again in {wait} s.")
        time.sleep(wait)
        waited, wait = waited + wait, min(2 * wait, _LONGEST_WAIT)


def has_commits(name: str | None) -> bool:
    """False for a folder, for a bucket, and for the copy that `datasets` takes when it is offline."""
    if not name or name.removeprefix(_PREFIX).count("/") > 1 or Path(name).exists():
        return False
    return not is_offline()


def is_offline() -> bool:
    """Whether HF_HUB_OFFLINE or HF_DATASETS_OFFLINE is set."""
    import datasets  # It takes seconds to import, and no other source needs it.
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE


def current_revision(name: str, revision: str | None) -> str:
    """The commit that a branch or tag stands for now."""
    from huggingface_hub import HfApi

    info = HfApi().dataset_info(name.removeprefix(_PREFIX), revision=revision, expand=["sha"], timeout=30)
    return str(info.sha)


def outage(name: str, error: BaseException, revision: str | None) -> OutageError | None:
    """If an outage is behind `error`. Until the hub has given a `revision`, there may be no network."""
    reason = _passing_reason(error, revision is not None)
    if reason is None and revision is not None:
        # `datasets` takes some failed requests for missing files, so see whether the hub answers.
        try:
            current_revision(name, revision)
        except Exception as second:  # The hub's client and its HTTP library share no base class.
            reason = _passing_reason(second, True)
    return OutageError(f"the hub did not deliver {name} ({reason}).") if reason else None


def _passing_reason(error: BaseException, reached: bool) -> str | None:
    causes = list(_causes(error))
    for cause in causes:
        if (status := getattr(getattr(cause, "response", None), "status_code", None)) in _PASSING_STATUSES:
            return f"status {status}"
    lost = any(kind.__name__ in _NETWORK_ERRORS for cause in causes for kind in type(cause).__mro__)
    return "no connection" if lost and reached else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
