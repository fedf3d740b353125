import pytest

from freetf.errors import UserError
from freetf.io import parse_json, parse_yaml, read_json


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"a": ', "}")])
def test_nesting_is_read_or_refused_and_never_crashes(parse, start, end):
    assert str(parse(start * 100 + "7" + end * 100)).count(start[0]) == 100
    with pytest.raises(ValueError, match="nested too deep"):
        parse(start * 100_000 + "7" + end * 100_000)


def test_a_deep_file_is_named(tmp_path):
    (tmp_path / "z.json").write_text('{"codes": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(UserError, match=r"z\.json.*nested"):
        read_json(tmp_path / "z.json")


def test_a_fault_in_yaml_is_one_line_that_says_where():
    with pytest.raises(ValueError, match=r"^.*line 2.*$"):
        parse_yaml("a: 1\n]")
