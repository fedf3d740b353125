"""What to read, how to tokenize it, and how to cut it into windows."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, get_type_hints

from freetf.data.names import template_names
from freetf.errors import UserError

BUILT_IN_TOKENIZERS = ("bpe", "bytes")
# Each synthetic task's window.
SYNTHETIC_SEQ_LENS = {"paper": 65, "checks": 25, "rules": 13, "rules_filler": 17}
SYNTHETIC_SEQ_LENS |= {"rules_prefix": 15, "rules_filler_prefix": 19}
MAX_VOCAB_SIZE = 1 << 22
VALIDATION_KEYS = ("val_fraction", "val_path", "val_split")  # at most one is set

_FIELD_KEYS = ("text_field", "prompt_field", "completion_field", "prompt_template", "parse_markers")
_HUB_KEYS = ("hub_name", "hub_config", "hub_split", "hub_revision", "val_split")
_SPLIT_KEYS = ("max_tokens", "val_fraction", "val_path")
_KEYS_OF_SOURCE = {
    "stdlib": _SPLIT_KEYS,
    "files": ("path", "encoding", "all_splits", *_FIELD_KEYS, *_SPLIT_KEYS),
    "hf": ("path", *_HUB_KEYS, *_FIELD_KEYS, *_SPLIT_KEYS),
    "synthetic": (),
    "mixture": (),
}


@dataclass
class SourceConfig:
    """One body of documents."""

    source: str = "files"  # files, hf or stdlib
    path: str | None = None  # files: a file, folder or glob; hf: a local dataset folder
    encoding: str | None = None  # of the files; None: UTF-8, or what a byte order mark says
    text_field: str | None = None  # the column that holds the text; None: found from the column names
    prompt_field: str | None = None  # the column of prompts, which are not scored
    completion_field: str | None = None  # the column of their completions
    hub_name: str | None = None  # a dataset on the Hugging Face hub
    hub_config: str | None = None  # its configuration; None: the default one
    hub_split: str | None = None  # its split; None: "train"
    hub_revision: str | None = None  # its branch, tag or commit; None: the newest
    max_tokens: int | None = None  # the most training tokens to keep; None: all
    val_fraction: float | None = None  # share of the bytes held out; None: 5%, but at most 4 MiB
    prompt_template: str | None = None  # makes the prompt from columns, as in "Q: {question}\nA:"
    parse_markers: bool | None = None  # a special token that is written out becomes that token; None: no
    val_path: str | None = None  # a file, folder or glob to validate on; None: a part of the data is held out
    val_split: str | None = None  # hf: the split to validate on; None: a part of the data is held out
    all_splits: bool | None = None  # files: train on a folder's test and validation files too; None: no

    @property
    def place(self) -> tuple:
        """Where the documents lie, whichever of their fields are read and however they are split."""
        path = self.path and Path(str(_absolute(self.path))).resolve()
        return self.source, path, self.hub_name, self.hub_config, self.hub_split or "train"

    @property
    def title(self) -> str:
        """The source's name in a listing."""
        return " ".join(filter(None, [self.path or self.hub_name or self.source, self.hub_split]))

    @property
    def pairs(self) -> bool:
        """Whether the keys name a prompt and a completion."""
        return self.completion_field is not None

    def _problems(self, at: str) -> list[str]:
        """What is wrong with the keys, which the user knows under the prefix `at`."""
        if self.source not in _KEYS_OF_SOURCE:
            return [f"{at}.source={self.source} is not one of {', '.join(_KEYS_OF_SOURCE)}."]
        found = [
            f"{at}.{key} does not apply to the source '{self.source}'; it is for "
            + " or ".join(f"'{name}'" for name, keys in _KEYS_OF_SOURCE.items() if key in keys)
            + "."
            for key in ("path", "encoding", "all_splits", *_FIELD_KEYS, *_HUB_KEYS, *_SPLIT_KEYS)
            if getattr(self, key) is not None and key not in _KEYS_OF_SOURCE[self.source]
        ]
        if self.source == "files" and not self.path:
            found.append(f"Set {at}.path to a file, a folder or a glob.")
        if self.source == "hf" and bool(self.path) == bool(self.hub_name):
            found.append(f"Set either {at}.hub_name (a dataset on the hub) or {at}.path (a local one).")
        if self.prompt_field is not None and self.prompt_template is not None:
            found.append(f"Set either {at}.prompt_field or {at}.prompt_template, not both.")
        if (self.prompt_field is None and self.prompt_template is None) == self.pairs:
            prompt = "prompt_field" if self.prompt_template is None else "prompt_template"
            found.append(f"Set {at}.{prompt} and {at}.completion_field together.")
        if self.prompt_template is not None and not template_names(self.prompt_template):
            found.append(f"{at}.prompt_template names no field. Put one in braces, as in 'Q: {{question}}'.")
        if self.pairs and self.text_field is not None:
            found.append(f"Set either {at}.text_field or the prompt and completion fields, not both.")
        if self.max_tokens is not None and self.max_tokens < 1:
            found.append(f"{at}.max_tokens must be positive, not {self.max_tokens}.")
        if self.val_fraction is not None and not 0 < self.val_fraction < 1:
            found.append(f"{at}.val_fraction must be above 0 and below 1, not {self.val_fraction}.")
        if sum(getattr(self, key) is not None for key in VALIDATION_KEYS) > 1:
            found.append(f"Set only one of {', '.join(f'{at}.{key}' for key in VALIDATION_KEYS)}.")
        if self.val_path == "" or self.val_split in ("", self.hub_split or "train"):
            key = "val_path" if self.val_path == "" else "val_split"
            found.append(f"{at}.{key} must name other data than that for training. Or leave it out.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                found.append(f"{at}.encoding={self.encoding} is unknown; try cp1252 or utf-16-le.")
        return found

    def absolute(self) -> Self:
        """A copy whose local paths hold from any working directory."""
        return replace(self, path=_absolute(self.path), val_path=_absolute(self.val_path))


@dataclass
class MixtureSource(SourceConfig):
    """One part of a mixture."""

    weight: float = 1.0  # its share of the training windows, relative to the other parts


@dataclass
class DataConfig(SourceConfig):
    """A source (or a mixture of them), with the settings that all sources share."""

    source: str = "stdlib"  # stdlib, files, hf, synthetic or mixture
    # Each is a MixtureSource, or its keys. Hydra cannot add to a dict of dataclasses from the command line.
    sources: dict[str, Any] = field(default_factory=dict)  # a mixture's parts, by name
    seq_len: int = 256  # tokens in a window
    mask_documents: bool = False  # keep attention within each plain document, as it is in each pair
    tokenizer: str = "bpe"  # "bpe", "bytes", a tokenizer.json or a name on the hub
    vocab_size: int = 4096  # the size of the BPE to train
    eos_token: str | None = None  # the end-of-text marker; None: found among the special tokens
    cache_dir: str | None = None  # where prepared data is kept; None: freetf/ in the user's cache
    task: str = "paper"  # of the synthetic source: paper, checks, rules or rules_filler
    # the window grows from seq_len to the longest pair or conversation, up to this; None: it does not grow
    max_seq_len: int | None = None

    def __post_init__(self) -> None:
        self.sources = {name: _mixture_source(name, part) for name, part in self.sources.items()}
        found = self._problems("data") + self._mixture_problems()
        for key in ("seq_len", "max_seq_len"):
            if (size := getattr(self, key)) is not None and size < 1:
                found.append(f"data.{key} must be positive, not {size}.")
        if (length := SYNTHETIC_SEQ_LENS.get(self.task)) is None:
            found.append(f"data.task must be one of {', '.join(SYNTHETIC_SEQ_LENS)}, not {self.task!r}.")
        elif self.source == "synthetic" and self.seq_len != length:
            found.append(f"The synthetic task needs data.seq_len={length}, not {self.seq_len}.")
        elif self.source != "synthetic" and self.task != DataConfig.task:
            found.append("data.task needs data=synthetic.")
        if self.vocab_size < 257:
            found.append("data.vocab_size must be at least 257: the 256 bytes and the end-of-text marker.")
        if self.vocab_size > MAX_VOCAB_SIZE:
            found.append(f"data.vocab_size must be at most {MAX_VOCAB_SIZE:,}, not {self.vocab_size:,}.")
        if found:
            raise UserError("\n".join(found))

    def weights(self) -> dict[str, float]:
        """Each source's share of the training windows; the shares sum to 1."""
        total = sum(part.weight for part in self.sources.values())
        return {name: self.sources[name].weight / total if total else 1.0 for name in self.parts()}

    def parts(self) -> dict[str, SourceConfig]:
        """The sources by name: sorted, since a stored config may have its keys in another order."""
        return dict(sorted(self.sources.items())) or {self.source: self}

    def _mixture_problems(self) -> list[str]:
        if self.source != "mixture":
            return ["data.sources needs data=mixture."] if self.sources else []
        if not self.sources:
            return ["A mixture needs sources, such as '+data.sources.books={path:books,weight:3}'."]
        found = []
        for name, part in self.sources.items():
            at = f"data.sources.{name}"
            if part.source in ("synthetic", "mixture"):
                found.append(f"{at}.source must be stdlib, files or hf.")
            if not 0 < part.weight < math.inf:
                found.append(f"{at}.weight must be positive, not {part.weight}.")
            found += part._problems(at)
        return found

    def absolute(self) -> Self:
        """A copy whose local paths hold from any working directory."""
        local = self.tokenizer not in BUILT_IN_TOKENIZERS and Path(self.tokenizer).expanduser().exists()
        return replace(
            self,
            path=_absolute(self.path),
            val_path=_absolute(self.val_path),
            cache_dir=_absolute(self.cache_dir),
            tokenizer=str(_absolute(self.tokenizer)) if local else self.tokenizer,
            sources={name: part.absolute() for name, part in self.sources.items()},
        )


def _mixture_source(name: str, part: object) -> MixtureSource:
    if isinstance(part, MixtureSource):
        return part
    at, types = f"data.sources.{name}", get_type_hints(MixtureSource)
    if not isinstance(part, dict):
        raise UserError(f"{at} needs keys, as in '+{at}={{path:books,weight:3}}'.")
    for key, value in part.items():
        if key not in types:
            raise UserError(f"{at}.{key} is unknown. A source's keys are {', '.join(types)}.")
        if not isinstance(value, types[key]) and not (key == "weight" and isinstance(value, int)):
            wanted = getattr(types[key], "__name__", types[key])
            raise UserError(f"{at}.{key} must be of type {wanted}, not {value!r}.")
    return MixtureSource(**part)


def _absolute(path: str | None) -> str | None:
    # Path.expanduser raises for an unknown user.
    return path and str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111
