"""The Hugging Face hub: downloads, the commits of datasets, and what a failed request means.

Its libraries take seconds to import, so each function imports what it needs.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from tokenizers import Tokenizer

from freetf.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ATTEMPTS = 65  # an hour, at waits that double from 2 s to a minute
_DATASET_PREFIX = "hf://datasets/"
_OUTAGE_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since the hub's client has had three HTTP libraries.
_NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "ChunkedEncodingError"}


class MissingFileError(UserError):
    """A repository exists, but lacks the file that was asked for."""


class OutageError(UserError):
    """The hub failed in a way that may pass."""


def download_file(name: str, file: str, cure: str, revision: str | None = None) -> Path:
    """The path of a model repository's `file` in the hub's cache. `cure` is the advice for a wrong name."""
    from huggingface_hub import hf_hub_download

    with _explaining_failure(name, cure):
        return Path(hf_hub_download(name, file, revision=revision))


def try_download(name: str, file: str, revision: str) -> None:
    """Adds a file that is not essential to its snapshot in the hub's cache, if the hub gives it at once."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    with suppress(Exception):  # the hub's client and its HTTP library share no base class
        get_hf_file_metadata(hf_hub_url(name, file, revision=revision))  # a download would wait and retry
        hf_hub_download(name, file, revision=revision)


def download_snapshot(name: str, patterns: Sequence[str], cure: str, revision: str | None = None) -> Path:
    """The folder in the hub's cache, named by its commit, with a model's files that match `patterns`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        """A snapshot has bars even when all of it is cached. A file has one only while it is downloaded."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    with _explaining_failure(name, cure):
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns], tqdm_class=NoBar))


@contextmanager
def _explaining_failure(name: str, cure: str) -> Iterator[None]:
    """Turns a failed download into an error that tells a wrong `name` from a hub that is out of reach."""
    from huggingface_hub import constants, errors

    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated: accept its terms on its page at huggingface.co, "
            "and log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(f"{name} does not exist, here or on the hub, unless it is private. {cure}") from error
    except errors.RemoteEntryNotFoundError as error:
        file = error.response.url.path.rpartition("/")[2]
        raise MissingFileError(f"the hub repository {name} has no {file}. {cure}") from error
    except Exception as error:  # the hub's client and its HTTP library share no base class
        if constants.HF_HUB_OFFLINE:
            raise UserError(
                f"{name} is not a path here, and is not whole in the hub's cache: "
                "check the name, or unset HF_HUB_OFFLINE to download it."
            ) from error
        cause = error.__cause__ or error
        status = _status(cause)
        reason = f"HTTP {status}" if status else getattr(cause, "strerror", None) or type(cause).__name__
        raise UserError(
            f"cannot download {name} from the hub ({reason}): check the connection, and try again."
        ) from error


def datasets_offline() -> bool:
    """Whether HF_HUB_OFFLINE or HF_DATASETS_OFFLINE is set."""
    import datasets
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE


def has_commits(name: str | None) -> bool:
    """Whether a dataset's name can be pinned to a commit. A folder, a bucket or an offline copy cannot."""
    if not name or name.removeprefix(_DATASET_PREFIX).count("/") > 1 or Path(name).exists():
        return False
    return not datasets_offline()


def dataset_commit(name: str, revision: str | None) -> str:
    """The commit that a dataset's branch or tag stands for now."""
    from huggingface_hub import HfApi

    repository = name.removeprefix(_DATASET_PREFIX)
    return str(HfApi().dataset_info(repository, revision=revision, expand=["sha"], timeout=30).sha)


def raise_if_outage(name: str, error: BaseException, commit: str | None) -> None:
    """Raises an OutageError if an outage is behind the `error` in reading a dataset.

    A lost connection counts only once the hub has given a `commit`: before, there may be no network at all.
    """
    reason = _outage_reason(error, reached=commit is not None)
    if reason is None and commit is not None:
        # `datasets` takes some failed requests for missing files, so see whether the hub answers.
        try:
            dataset_commit(name, commit)
        except Exception as second:
            reason = _outage_reason(second, reached=True)
    if reason:
        raise OutageError(f"the hub did not deliver {name} ({reason}).") from error


def retry_on_outage(action: Callable[[], T]) -> T:
    """The result of `action`, which is repeated for up to an hour while it raises OutageError."""

    def warn(state: Any) -> None:
        log.warning(f"{state.outcome.exception()} Trying again in {state.upcoming_sleep:.0f} s.")

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OutageError),
            wait=tenacity.wait_exponential(multiplier=2, max=60),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
            before_sleep=warn,
            reraise=True,
        )(action)
    except OutageError as error:
        raise UserError(
            f"{error} It has failed for an hour. The files that were read are kept, "
            "so run the same command again later."
        ) from error


def _outage_reason(error: BaseException | None, reached: bool) -> str | None:
    """The HTTP status of an outage among the error's causes, or a lost connection to a `reached` hub."""
    lost = False
    while error is not None:
        if _status(error) in _OUTAGE_STATUSES:
            return f"HTTP {_status(error)}"
        lost |= any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
        error = error.__cause__ or error.__context__
    return "no connection" if lost and reached else None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def as_in_transformers(tokenizer: Tokenizer, origin: str) -> Tokenizer:
    """The tokenizer that AutoTokenizer makes of this tokenizer.json of the folder or hub repository `origin`.

    Llama 2's kind of file puts a space after each marker, and the files beside it decide whether that counts.
    Other kinds are returned as they are, since transformers takes seconds to import.
    """
    spec = json.loads(tokenizer.to_str())
    steps = json.dumps([spec["normalizer"], spec["pre_tokenizer"]])
    if '"type": "Prepend"' not in steps and '"prepend_scheme": "always"' not in steps:
        return tokenizer
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
        return Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    except Exception as error:  # transformers raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"transformers cannot load the tokenizer of {origin} ({reason}): check its tokenizer_config.json."
        ) from error
