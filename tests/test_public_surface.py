"""The names that a release documented still exist. Their defaults and the presets' values may change."""

import re
from pathlib import Path

from freetf.config.compose import GROUPS
from tests.surface import surface


def without_value(line):
    """The first release also listed each default, and each value of a preset."""
    line = re.sub(r"(FreeTransformerConfig\()\d+: ", r"\1", line)  # its fields are now keyword-only
    line = re.sub(r"run_tasks(?=\(\w+=)", "TaskSuite", line)  # it passes its options on
    if preset := re.match(rf"train ({'|'.join(GROUPS)})=\w+", line):
        return preset[0]
    return re.sub(r"=.*", "=...)" if line.startswith("freetf.") else "=...", line)


def test_every_released_name_argument_flag_key_and_preset_is_still_there():
    released = (Path(__file__).parent / "fixtures/surface_v1.txt").read_text().splitlines()
    assert len(released) == 616
    today = set(surface())
    today |= {line.replace("=...)", ")") for line in today}  # a required argument may gain a default
    assert sorted(set(map(without_value, released)) - today) == []
