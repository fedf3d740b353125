"""Finding tasks of lm-evaluation-harness by name, before any of their data or code is loaded."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.parsing import check_yaml

PRESETS = {"paper": ("humaneval_plus", "mbpp", "gsm8k", "mmlu", "commonsense_qa")}


def find_tasks(names: list[str], include_path: str | None, allow_code: bool) -> Any:
    """A TaskManager that knows all the names. It has downloaded nothing, and imported no task's code."""
    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else Path(include_path).expanduser()
    if folder is not None and not folder.is_dir():
        raise UserError(f"task_dir={include_path} is not a folder: give one that holds task files.")
    for path in folder.rglob("*.yaml") if folder else ():
        try:
            check_yaml(path.read_bytes())
        except OSError:
            continue  # as the harness does
        except ValueError as error:
            raise UserError(f"cannot read {path}: {error}. Take it out of task_dir.") from error
    # Indexing the harness's own thousands of files is slow, so local tasks are tried alone first.
    for built_in in (False, True):
        manager = TaskManager(include_path=folder, include_defaults=built_in)
        parts = {name: list(_parts(name, manager.task_index, ())) for name in names}
        unknown = [part for found in parts.values() for part, config in found if config is None]
        if not unknown:
            break
    else:
        close = difflib.get_close_matches(unknown[0], [*manager.all_tasks, *PRESETS], n=3)
        raise UserError(
            f"there is no task {unknown[0]}{' (close: ' + ', '.join(close) + ')' if close else ''}: "
            "name one of the harness's, or one that a valid .yaml file in task_dir defines."
        )
    unsafe = [name for name in names if any(c and c.get("unsafe_code") for _, c in parts[name])]
    if unsafe and not allow_code:
        raise runs_code(unsafe)
    return manager


def _parts(
    item: str | dict[str, Any], index: Mapping[str, Any], above: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """The name and config of a task, tag or group and of all that it holds; None for an unknown name."""
    inline = item if isinstance(item, dict) else {}
    name = str(inline.get("group") or inline.get("task") if inline else item)
    if name in above:
        raise UserError(f"the group {name} contains itself: correct its task file.")
    entry = index.get(name)
    if entry is None and not inline.keys() & {"group", "include", "dataset_path", "custom_dataset"}:
        yield name, None
        return
    config = {**(entry.cfg or {}), **inline} if entry else inline
    yield name, config
    members = sorted(entry.tags) if entry and entry.cfg is None else config.get("task")
    if entry and entry.cfg and not isinstance(members, list):  # a group named by an inline `task` key
        members = entry.cfg.get("task")
    for member in members if isinstance(members, list) else ():
        yield from _parts(member, index, (*above, name))


def runs_code(names: list[str]) -> UserError:
    return UserError(
        f"{', '.join(names)} would run code that the model writes, unsandboxed: "
        "set allow_code=true, inside a container that you can throw away."
    )
