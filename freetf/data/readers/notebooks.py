"""Jupyter notebooks, as the text of their cells."""

import json
from pathlib import Path

from freetf.data.readers.records import Document, Record, Skip
from freetf.data.readers.text import open_text
from freetf.errors import UserError

NOTEBOOK = ".ipynb"


def read_notebook(path: Path, encoding: str | None) -> Record:
    """The cells' sources, with a blank line between them. Outputs and attachments are left out."""
    with open_text(path, encoding) as file:
        text = file.read()
    if not text.strip():
        return Skip("empty file")
    try:
        # A source is a string, or a list of its lines.
        sources = ["".join(cell["source"]).strip("\n") for cell in json.loads(text)["cells"]]
        return Document(["\n\n".join(source for source in sources if source.strip()).encode()])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged, or is not a notebook of format 4. "
            "Save it again with Jupyter, or leave it out of data.path."
        ) from error
