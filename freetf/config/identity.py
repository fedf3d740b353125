"""How two runs' settings differ, and which differences make them two runs."""

import hashlib
import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from freetf.config.keys import Role, flatten
from freetf.config.schema import TARGET, RunConfig, has_role
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

_FINGERPRINT_CAUSES = {
    "documents": "the documents' texts or their order",
    "tokenizer": "the tokenizer",
    "split": "the held-out split or the token budget",
    "rules": "the rules of the split",
    "trained": "the held-out text that its parent trained on",
    "windows": "the windows",
    "start": "the start marker",
    "template": "the chat template",
    "parse_markers": "how markers in the text are read",
    "weights": "the mixture's weights",
    "order": "the data module's seed",
    "loader": "the kind of loader",
}


def resume_conflicts(old: Mapping[str, Any], new: Mapping[str, Any], settled: bool) -> list[str]:
    """The changes that a resume refuses. Until it is `settled`, `new` lacks what the data decides."""
    unsettled = [Role.FROM_DATA, Role.WINDOW] if new["data"].get("max_seq_len") else [Role.FROM_DATA]
    return _described(old, new, Role.RESULT, () if settled else unsettled)


def fork_conflicts(parent: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The changes that a fork refuses."""
    return _described(parent, new, Role.STATE)


def _described(
    old: Mapping[str, Any], new: Mapping[str, Any], role: Role, skip: Collection[Role] = ()
) -> list[str]:
    return [
        f"{key} ({before}, now {after})"
        for key, (before, after) in changes(old, new).items()
        if has_role(key, role) and not any(has_role(key, other) for other in skip)
    ]


def code_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The stored keys that name code, with the arguments of its classes."""
    flat = flatten(
        {part: settings.get(part) for part in ("module", "callbacks", "loggers", "model", "tasks")}
    )
    named = {key.partition(".")[0] for key, value in flat.items() if TARGET in f"{key}{value}"}
    return {
        key: value
        for key, value in flat.items()
        if key.partition(".")[0] in named & {"module", "callbacks", "loggers"}
        or (value and key in (f"model.{TARGET}", "tasks.task_dir", "tasks.allow_code"))
    }


def require_classes(run: Path, stored: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Refuses `new` settings that lack a class of the model or the module that the run was started with."""
    lacking = code_keys(stored).keys() - flatten(new).keys()
    if any(key.startswith(("model.", "module.")) and key.endswith(TARGET) for key in lacking):
        raise UserError(custom_classes_message(run, stored))


def custom_classes_message(run: Path, stored: Mapping[str, Any]) -> str:
    """The message that lists the arguments by which a run's custom classes are named again."""
    arguments = [
        f"{'' if key.startswith('tasks.') else '+'}{key}="
        + (value if key.endswith((TARGET, "task_dir")) else json.dumps(value, ensure_ascii=False))
        for key, value in code_keys(stored).items()
    ]
    return (
        f"the run in {run} has custom classes, which a folder never imports. "
        f"Repeat these arguments, or pass the classes to freetf.train: {shlex.join(arguments)}"
    )


def changed_data(stored: Mapping[str, str], fingerprint: Mapping[str, str]) -> str | None:
    """A line on how `fingerprint` differs from the `stored` one; None if they are equal."""
    parts = [key for key in {**fingerprint, **stored} if stored.get(key) != fingerprint.get(key)]
    return f"data: {', '.join(_FINGERPRINT_CAUSES.get(key, key) for key in parts)} changed" if parts else None


def changed_data_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The keys that differ and may select other data."""
    return [
        key for key in changes(old, new) if key.startswith("data.") and not has_role(key, Role.BOOKKEEPING)
    ]


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each key that differs, with both values. A key that an older release did not store had its default."""

    def leaves(tree: Mapping[str, Any]) -> dict[str, Any]:  # a mapping inside a section is one value
        sections = {name: part for name, part in tree.items() if isinstance(part, Mapping)}
        plain = {name: value for name, value in tree.items() if name not in sections}
        return plain | {
            f"{name}.{key}": value for name, part in sections.items() for key, value in part.items()
        }

    def same(key: str, a: Any, b: Any) -> bool:  # a script's class is __main__.Mine, and mine.Mine elsewhere
        return a == b or (key.endswith(TARGET) and str(a).rpartition(".")[2] == str(b).rpartition(".")[2])

    defaults = leaves(asdict(RunConfig()) | {"model": asdict(FreeTransformerConfig())})
    before, after = defaults | leaves(old), leaves(new)
    pairs = {key: (before.get(key), after.get(key)) for key in after | before}
    return {key: pair for key, pair in pairs.items() if not same(key, *pair)}


def identifies_run(key: str, settings: RunConfig) -> bool:
    """Whether another value of this key makes another run, with another default folder."""
    if key.startswith("data."):
        return not has_role(key, Role.BOOKKEEPING) and key != "data.max_seq_len"
    return has_role(key, Role.RESULT) or key in (settings.train.length_key, "train.max_epochs")


def settings_hash(settings: RunConfig) -> str:
    """Six characters for a default folder. Keys at their defaults are left out, so a new key moves no run."""
    defaults = flatten(asdict(RunConfig()))
    flat = flatten(asdict(settings) | {"data": asdict(settings.data.absolute())})
    chosen = {
        key: value
        for key, value in flat.items()
        if (identifies_run(key, settings) or key.startswith("model.")) and value != defaults.get(key)
    }
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]
