"""Bits per byte of gzip on held-out text: `python -m benchmarks.gzip_bits [data=... as for train]`."""

import gzip
import sys

from freetf.cli.overrides import read_run_config
from freetf.data.corpus import prepare

if __name__ == "__main__":
    text = "".join(prepare(read_run_config(sys.argv[1:])[0].data).validation_text()).encode()
    print(f"gzip -9: {8 * len(gzip.compress(text, 9)) / len(text):.3f} bits per byte on {len(text):,} bytes")
