"""Bits per byte of gzip on held-out text: `python -m benchmarks.gzip_bits [data=... as for train]`."""

import gzip
import sys

from freetf.data.corpus import prepare
from freetf.runs.settings import as_settings

if __name__ == "__main__":
    settings = as_settings(sys.argv[1:])
    corpus = prepare(settings.data)
    sources = corpus.validation(settings.train.val_tokens).values()
    rows = [row for windows in sources for row in windows.batch(range(len(windows)))["targets"]]
    validated = corpus.tokenizer.decode_batch([row[row >= 0].tolist() for row in rows])
    for name, texts in (("what training validates", validated), ("all held out", corpus.validation_text())):
        text = "".join(texts).encode()
        print(f"{name}: {8 * len(gzip.compress(text, 9)) / len(text):.3f} bits per byte of {len(text):,}")
