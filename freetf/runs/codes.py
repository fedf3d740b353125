"""What a run brings to its codes: its examples, and the keys by which it read its files."""

import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from freetf.data.config import SourceConfig
from freetf.data.examples import FIELD_KEYS, READING_KEYS, Example, Rows, batch_examples
from freetf.data.order import spread
from freetf.data.readers.fields import GuessError, MissingFieldError
from freetf.errors import UserError
from freetf.inference.codes import MOST_EXAMPLES, affordable, sample_examples
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer
from freetf.runs.folder import RunFolder
from freetf.runs.held_out import run_corpus, stored_data

log = logging.getLogger(__name__)

FEW_EXAMPLES = 200  # Fewer held-out ones are topped up, as they would show few marks.


def run_examples(
    run: RunFolder, model: FreeTransformer, tokenizer: Tokenizer, count: int | None = None
) -> tuple[list[Example], int]:
    """A sample of the run's examples, and how many of them are held out. Those come first."""
    most = count or MOST_EXAMPLES
    sources = run_corpus(run, model.config, tokenizer).validation().values()
    batches = (windows.batch([n]) for windows in sources for n in spread(len(windows), most).tolist())
    examples = sample_examples((one for batch in batches for one in batch_examples(batch)), most)
    held_out, wanted = len(examples), count or FEW_EXAMPLES
    if held_out < wanted and (count or len(affordable(model, examples)) == held_out):
        corpus = run_corpus(run, model.config, tokenizer, training=True)
        batch = corpus.train_batch(range(min(wanted, corpus.train_windows or wanted)), seed=0)
        examples += sample_examples(batch_examples(batch), wanted - held_out)
    examples = examples if count else affordable(model, examples)
    return examples, min(held_out, len(examples))


def examples_in_words(count: int, held_out: int) -> str:
    trained = f" and {count - held_out:,} from training" if count > held_out else ""
    return f"{held_out:,} held-out example{'s' * (held_out != 1)}{trained}"


def rows_as_run(
    path: str,
    run: RunFolder | None,
    config: FreeTransformerConfig,
    tokenizer: Tokenizer,
    given: Mapping[str, Any],
) -> Rows:
    """The rows of `path`, by the run's keys and the `given` ones.

    A file that lacks the run's fields may still be in a layout that training knows.
    """
    keys, documents = _run_keys(run, path) if run else ({}, None)
    unnamed = keys | dict.fromkeys(FIELD_KEYS)

    def opened(stored: dict[str, Any]) -> Rows:
        rows = Rows(path, config, tokenizer, {**stored, **given}, documents)
        next(iter(rows))  # which looks for the fields
        return rows

    if given.keys() & set(FIELD_KEYS):
        return opened(unnamed)
    try:
        return opened(keys)
    except MissingFieldError as missing:
        if template := keys["prompt_template"]:  # Bare prompts would lack its words.
            raise UserError(
                f"{missing} The run made its prompts by {template!r}: give data.prompt_template with this "
                "file's names, and data.completion_field."
            ) from None
        try:
            rows = opened(unnamed)
        except GuessError:
            cure = "Here, give data.prompt_field=NAME data.completion_field=NAME, or data.text_field=NAME."
            raise UserError(f"{missing} {cure}") from None
    log.warning(f"{path} lacks the run's fields, so its own were found by their usual names.")
    return rows


def _run_keys(run: RunFolder, path: str) -> tuple[dict[str, Any], bool]:
    """The reading keys of the run's source at `path`, or of its first; and whether it may have plain text."""
    sources = list(stored_data(run).parts().values())
    own = [source for source in sources if source.place == SourceConfig(path=path).place]
    keys = {key: getattr((own or sources)[0], key) for key in READING_KEYS}
    if not own:  # A file in UTF-8 would be read as cp1252 without an error.
        del keys["encoding"]
    templated = "template" in run.record()["fingerprint"] and len(sources) == 1
    documents = not templated and not all(one.pairs for one in sources)
    return keys, documents
