import bz2
import csv
import gzip
import io
import json
import lzma

import pytest

from freetf.data.readers import delimited, json_values, records
from freetf.errors import UserError

TEXTS = ["NA", "null", "007", "2024-01-02", 'café; "a", b', "two\nlines", "raw\u2029separator"]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text"), columns=slice(None)):
    out = io.StringIO()
    rows = [header, *enumerate(TEXTS)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(row[columns] for row in rows)
    return out.getvalue()


@pytest.fixture
def read(load, tmp_path):
    def read(name, content, **keys):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(load(path, split="all", **keys).validation_text())

    return read


SAME = {
    "clean.jsonl": JSONL,
    "bom crlf é [1].jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank.jsonl": JSONL.replace("\n", "\n\n").rstrip(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "big_endian.jsonl": ("\ufeff" + JSONL).encode("utf-16-be"),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.JSONL.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "wrapped_strings.json": json.dumps({"version": 1, "data": TEXTS}),
    "columns.json": json.dumps({"text": TEXTS}),
    "clean.csv": table(),
    "a.csv.bz2": bz2.compress(table().encode()),
    "excel.csv": "\ufeffsep=;\r\n" + table(";", ("ID", " Text ")).replace("\n", "\r\n"),
    "title.csv": "Export of May,\n,\n" + table() + ",\n\n",
    "other_name.csv": "Export of May,\n,\n" + table(header=("id", "review")),
    "one_column.csv": table(";", columns=slice(1, 2)),
    "spaced.csv": "id, text\n" + "".join(f'1, "{t.replace(chr(34), 2 * chr(34))}"\n' for t in TEXTS),
    "utf16.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(read, name):
    assert read(name, SAME[name]) == TEXTS


@pytest.mark.parametrize("name", ["clean.jsonl", "array.json"])
def test_json_values_may_span_reads(read, monkeypatch, name):
    monkeypatch.setattr(json_values, "_READ_CHARS", 3)
    assert read(name, SAME[name]) == TEXTS


def test_text_file_is_one_document(read):
    assert read("a.md", "\ufeffé\r\n\r\nb\u2029c\r\n") == ["é\n\nb\u2029c\n"]
    assert read("a.txt", "é".encode("cp1252"), encoding="cp1252") == ["é"]


def test_parquet_and_zstd(read):
    import pyarrow as pa
    import pyarrow.parquet as pq

    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), out)
    packed = pa.compress(JSONL.encode(), "zstd", asbytes=True)
    assert read("a.parquet", out.getvalue()) == TEXTS
    assert read("a.parquet.gz", gzip.compress(out.getvalue())) == TEXTS
    assert read("a.jsonl.zst", packed + packed) == TEXTS + TEXTS
    for name, content in [("b.parquet", out.getvalue()[:-9]), ("b.txt.zst", packed[:-9])]:
        with pytest.raises(UserError, match=f"{name} is cut off"):
            read(name, content)


BROKEN = {
    "bad.jsonl": ('{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "line 3: not valid JSON"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
    "number.jsonl": ('{"text": "a"}\n{"text": 7}\n', "line 2: 'text' holds int"),
    "half.jsonl": ('{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
    "two.jsonl": ('{"question": "a", "answer": "b"}\n', "'question', 'answer'.*data.text_field"),
    "chat.jsonl": ('{"id": "c-1", "turns": [{"say": "hi there"}]}\n' * 2, "in 'turns', and not in 'id'"),
    "versioned.json": ('{"version": "1.1", "data": ["one", "two"]}', "in 'data', and not in 'version'"),
    "splits.json": ('{"name": "c", "train": [{"text": "ab"}], "test": [{"text": "cd"}]}', "'train', 'test'"),
    "deep.json": ('{"data": [\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]}', "on line 4"),
    "deep_number.json": ('{"data": [\n{"text": "a"},\n{"text": 7}]}', "row 2: 'text' holds int"),
    "double_spaced.csv": ("type,review\r\r\nstory,Once\r\r\nnews,Today\r\r\n", "'type', 'review'"),
    "two.csv": ("text,content\na,b\n", "'text', 'content'.*data.text_field"),
    "headless.csv": ("1,first\n2,second\n", "line 1: .*header"),
    "ragged.csv": ("id,text\n1,a\n2,b,c\n", "line 3: 3 cells"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: bad quoting"),
    "latin.txt": (b"a\n" * 50_000 + b"caf\xe9\n", "line 50001: .*data.encoding"),
    "wide.txt": (("\ufeff" + "a\n" * 9000).encode("utf-16-be") + b"\xdc\0\0a", "line 9001: "),
    "unmarked.txt": ("hello".encode("utf-16-le"), "data.encoding"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-12], "cut off"),
    "archive.zip": (b"PK\3\4\0\0", "not text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_errors_name_the_file_and_the_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_the_only_string_is_the_text_beside_tags(read):
    assert read("a.json", '{"review": "good", "tags": []}') == ["good"]
    assert read("b.jsonl", '{"review": "so good", "tags": ["ok", "new"]}\n' * 2) == ["so good"] * 2
    with pytest.raises(UserError, match="'tags'"):  # most of this file's text would go unread
        read("c.jsonl", '{"review": "so good", "tags": ["a very long tag"]}\n' * 2)


def test_ids_beside_nested_text_in_parquet_are_refused(read):
    import pyarrow as pa
    import pyarrow.parquet as pq

    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([{"id": "c-1", "turns": [{"say": "hi there"}]}]), out)
    with pytest.raises(UserError, match="in 'turns', and not in 'id'"):
        read("a.parquet", out.getvalue())


def test_named_field(read):
    assert read("a.csv", "Question;Answer\na;b\n", text_field="answer") == ["b"]
    assert read("b.csv", "Reviews, May\nid,text\n1,a\n", text_field="text") == ["a"]
    assert read("c.json", BROKEN["versioned.json"][0], text_field="data") == ["one", "two"]
    assert read("d.jsonl", BROKEN["chat.jsonl"][0], text_field="id") == ["c-1", "c-1"]
    with pytest.raises(UserError, match=r"no field called 'txt'.*'id', 'text'"):
        read("a.jsonl", JSONL, text_field="txt")


@pytest.mark.parametrize(
    "rows", ["1,text,Once\n2,image,Twice\n", "a,image,Once\nb,text,Twice\nc,image,More\n"]
)
def test_a_cell_that_equals_the_named_field_is_no_header(read, rows):
    with pytest.raises(UserError, match=r"no field called 'text'.*'kind', 'story'"):
        read("a.csv", "id,kind,story\n" + rows, text_field="text")


@pytest.mark.parametrize(("name", "form"), [("a.csv", "text\n%s\n"), ("a.jsonl", '\n{"text": "%s"}\n')])
def test_long_fields_are_read_up_to_the_limit(read, monkeypatch, name, form):
    assert read(name, form % ("ab " * 50_000)) == ["ab " * 50_000]
    for module in (delimited, json_values, records):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(UserError, match="line 2: a record is longer than 1,000"):
        read(name, form % ("ab " * 200_000))


def test_skips_are_reported_even_from_the_cache(load, jsonl):
    path = jsonl(["a", None, "", "b"])
    for _ in range(2):
        assert "2 documents, 2 bytes; skipped 2 (1 empty text, 1 null text)" in load(path).describe()


def test_folder_and_glob(load, tmp_path):
    folder = tmp_path / "my [data]"
    (folder / "sub").mkdir(parents=True)
    for name, content in {"b.py": b"b", "a.txt": b"a", "sub/c.py": b"c", ".x": b"x", "d.so": b"\0"}.items():
        (folder / name).write_bytes(content)
    (folder / "sub" / "loop").symlink_to(folder)
    corpus = load(folder, split="all", cache_dir=str(folder / "cache"))
    assert list(corpus.validation_text()) == ["a", "b", "c"]
    assert "1 binary .so file, 1 hidden file" in corpus.describe()
    assert list(load(folder / "*" / "*.py", split="all").validation_text()) == ["c"]
    with pytest.raises(UserError, match="No files found"):
        load(folder / "*.csv")


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "**/**/*.txt", "*/*.txt"])
def test_a_file_is_read_once_however_many_links_lead_to_it(load, tmp_path, pattern):
    root = tmp_path / "crawl"
    for folder, text in {root / "may": "inside", tmp_path / "disk": "outside"}.items():
        folder.mkdir(parents=True)
        (folder / "a.txt").write_text(text)
    links = {"latest": "may", "more": "../disk", "may/b.txt": "a.txt", "may/up": "..", "may/self": "."}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert list(load(root / pattern, "all").validation_text()) == ["inside", "outside"]


def test_a_notebook_is_the_sources_of_its_cells(read):
    cells = [
        {"cell_type": "markdown", "source": "# Tides\n", "attachments": {"a.png": {"image/png": "iVBOR"}}},
        {"cell_type": "code", "source": [], "outputs": []},
        {"cell_type": "code", "source": ["if x:\n", "    print('é')"], "outputs": [{"text": ["é\n"]}]},
    ]
    notebook = json.dumps({"nbformat": 4, "cells": cells})
    expected = ["# Tides\n\nif x:\n    print('é')"]
    assert read("a.ipynb", notebook) == read("b.IPYNB.gz", gzip.compress(notebook.encode())) == expected
    for content in (notebook[:-9], '{"nbformat": 3, "worksheets": []}', "[1]"):
        with pytest.raises(UserError, match=r"c\.ipynb is damaged, or is not a notebook of format 4"):
            read("c.ipynb", content)
