"""`python -m benchmarks.export_memory MODEL [FORMAT:DTYPE ...]`: an export's peak memory, with its check."""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

from freetf.cli.output import print_table
from freetf.export import export_model
from freetf.weights.description import read_description
from freetf.weights.locating import resolve

CASES = ["transformers:f32", "transformers:bf16", "gguf:f16", "gguf:bf16", "gguf:q8_0"]


def status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(model: str, case: str) -> list[str]:
    """A row of the table. Resident memory counts mapped files too, but not llama.cpp's own process."""
    import torch.distributed.checkpoint  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    format, dtype = case.split(":")
    code = 0 if format == "transformers" and read_description(resolve(model))[0].has_modes else None
    libraries, start = status_bytes("VmRSS"), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        print(*export_model(model, folder, format, code=code, dtype=dtype)[1:2])
        size = max(path.stat().st_size for path in Path(folder).iterdir())
    sizes = (size, status_bytes("VmHWM") - libraries, libraries)
    return [case, *(f"{n / 1e6:,.0f} MB" for n in sizes), f"{time.perf_counter() - start:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run or a model folder, of a baseline or with modes")
    parser.add_argument("cases", nargs="*", default=CASES, metavar="FORMAT:DTYPE")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a peak never falls
        rows = [pool.apply(measure, (options.model, case)) for case in options.cases]
    print_table(
        "Exports", ["format", "the weights' file", "peak above the libraries", "libraries", "s"], rows
    )


if __name__ == "__main__":
    main()
