"""The Hugging Face hub: what its errors mean, and what transformers makes of a tokenizer's files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from tokenizers import Tokenizer

from freetf.errors import UserError, gated_error


@contextmanager
def explaining_hub(name: str, cure: str) -> Iterator[None]:
    """Turns a failed download into an error that tells a wrong `name` from a hub that is out of reach."""
    from huggingface_hub import constants, errors

    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError as error:
        raise gated_error(name) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(f"{name} does not exist, here or on the hub, unless it is private. {cure}") from error
    except errors.RemoteEntryNotFoundError as error:
        file = error.response.url.path.rpartition("/")[2]
        raise UserError(f"the hub repository {name} has no {file}. {cure}") from error
    except Exception as error:  # the hub's client and its HTTP library share no base class
        if constants.HF_HUB_OFFLINE:
            raise UserError(
                f"{name} is not a path here, and is not whole in the hub's cache: "
                "check the name, or unset HF_HUB_OFFLINE to download it."
            ) from error
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = f"HTTP {status}" if status else getattr(cause, "strerror", None) or type(cause).__name__
        raise UserError(
            f"cannot download {name} from the hub ({reason}): check the connection, and try again."
        ) from error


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
