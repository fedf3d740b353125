"""A folder's sampling settings, in the file where transformers keeps them."""

from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.storage import read_json, write_json
from freetf.weights.locating import CONFIG

GENERATION_CONFIG = "generation_config.json"
_KEYS = ("do_sample", "temperature", "top_k", "top_p")
_DEFAULT_TOP_K = 50  # transformers' own
# What else changes the tokens that transformers draws, each with the value at which it is off.
_OTHERS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}


def read_sampling(folder: Path) -> dict[str, Any] | None:
    """The config's `sampling`, as transformers would apply the settings. None if the folder has none."""
    stored = _stored(folder)
    if not stored.keys() & set(_KEYS):
        return None
    if not stored.get("do_sample"):
        return {"temperature": 0.0}
    temperature, top_p = stored.get("temperature", 1.0), stored.get("top_p", 1.0)
    top_k = stored.get("top_k", _DEFAULT_TOP_K)
    if type(top_k) is not int or not all(type(value) in (int, float) for value in (temperature, top_p)):
        raise UserError(f"the temperature, top_k or top_p in {folder} is not a number: correct it.")
    sampling = {"temperature": temperature}
    if top_k > 0:
        sampling["top_k"] = top_k
    if top_p < 1:
        sampling["top_p"] = top_p
    return sampling


def unsupported_settings(folder: Path) -> list[str]:
    """The folder's settings for generation that freetf cannot apply, as key=value."""
    stored = _stored(folder)
    return [f"{key}={stored[key]}" for key, off in _OTHERS.items() if stored.get(key, off) != off]


def write_sampling(folder: Path, sampling: dict[str, Any] | None) -> None:
    """The file's other keys stay."""
    if not sampling:
        return
    path, settings = folder / GENERATION_CONFIG, {"do_sample": True, "top_k": 0} | sampling
    kept = {key: value for key, value in read_json(path).items() if key not in _KEYS} if path.exists() else {}
    write_json(path, kept | ({"do_sample": False} if sampling.get("temperature") == 0 else settings))


def _stored(folder: Path) -> dict[str, Any]:
    """The keys that are set. Like transformers, it reads config.json if there is no other file."""
    path = next((folder / name for name in (GENERATION_CONFIG, CONFIG) if (folder / name).is_file()), None)
    return {key: value for key, value in read_json(path).items() if value is not None} if path else {}
