"""JSON and YAML from other hands. Whatever is wrong with a text, the error is a ValueError."""

import json
from typing import Any

MAX_DEPTH = 100  # Python's recursion gives out near 1,000 calls, and C's stack with no error at all
MAX_YAML_VALUES = 1_000_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def parse_json(text: str | bytes) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return check_depth(value)


def from_json(value: Any, name: str) -> Any:
    """A field's value, which a table's cell holds as JSON."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(
            f"{name!r} is not valid JSON: {value[:40]!r}. Save the data as JSON Lines."
        ) from error


def check_depth(value: Any) -> Any:
    """The value, unless its lists and objects are nested too deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (
            level := [inner for outer in level if isinstance(outer, dict | list) for inner in _in(outer)]
        ):
            return value
    raise ValueError(_TOO_DEEP)


def _in(container: dict | list) -> Any:
    return container.values() if isinstance(container, dict) else container


def parse_yaml(text: str | bytes) -> Any:
    import yaml

    check_yaml(text)
    try:
        return yaml.load(text, _loader())
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def check_yaml(text: str | bytes) -> None:
    """Refuses a text that is too deep or too large once its aliases are expanded, without building it.

    Call it before another library loads the text. Faults of syntax are left to that library.
    """
    import yaml

    anchors: dict[str | None, tuple[int, int]] = {}  # the values that each holds, and their depth
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # the anchor, values and depth of each
    try:
        for event in yaml.parse(text, _loader()):
            if isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = 0, MAX_DEPTH + 1  # until it ends, an alias of it is a loop
                open_nodes.append([event.anchor, 1, 0])
                values, depth = 0, 0
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values, depth = open_nodes.pop()
                anchors[anchor] = values, (depth := depth + 1)
            else:
                values, depth = (
                    anchors.get(event.anchor, (1, 0)) if type(event) is yaml.AliasEvent else (1, 0)
                )
            around = open_nodes[-1]
            around[1:] = around[1] + values, max(around[2], depth)
            if len(open_nodes) - 1 + depth > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            if around[1] > MAX_YAML_VALUES:
                raise ValueError(f"it holds more than {MAX_YAML_VALUES:,} values")
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml looks ahead, and may meet its own limit first
            raise ValueError(_TOO_DEEP) from None


def _loader() -> Any:
    import yaml

    return getattr(yaml, "CSafeLoader", yaml.SafeLoader)
