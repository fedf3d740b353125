import pytest

from freetf.errors import UserError
from freetf.io import MAX_DEPTH, parse_json, parse_yaml, read_json


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"a": ', "}")])
def test_nesting_is_read_up_to_the_limit_and_refused_beyond(parse, start, end):
    assert str(parse(start * MAX_DEPTH + "7" + end * MAX_DEPTH)).count(start[0]) == MAX_DEPTH
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(ValueError, match="nested more than 100 deep"):
            parse(start * depth + "7" + end * depth)


def test_a_deep_file_is_named(tmp_path):
    (tmp_path / "z.json").write_text('{"codes": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(UserError, match=r"z\.json.*nested"):
        read_json(tmp_path / "z.json")


def test_yaml_aliases_count_as_what_they_stand_for():
    def chain(width, length):
        lines = (f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * width)}]" for i in range(1, length))
        return "\n".join(["a0: &a0 [1]", *lines])

    assert parse_yaml(chain(2, 3))["a2"] == [[[1], [1]]] * 2
    for text, words in [(chain(9, 30), "values"), (chain(1, 200), "nested"), ("a: &a [*a]", "nested")]:
        with pytest.raises(ValueError, match=words):
            parse_yaml(text)
    with pytest.raises(ValueError, match="line 2"):
        parse_yaml("a: 1\n]")
