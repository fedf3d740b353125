"""`python -m benchmarks.serving RUN PROMPTS`: llama-server's greedy answers and speed, beside freetf's.

Each type of GGUF is served by the command that its export prints, on the CPU, and asked through OpenAI's API,
one request at a time. A speed counts the answers' tokens over the whole time, with that of the prompts.
"""

import argparse
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import freetf
from freetf.cli.prompts import read_prompts
from freetf.export import export_model
from freetf.export.gguf.server import SERVER, Server, serving
from freetf.model.ops import prepare_for_decoding

Answer = tuple[str, int]  # the text, and how many tokens were drawn
Results = dict[int | None, list[Answer]]  # by code


def timed(answer: Callable[..., Answer], prompts: list[Any], codes: Sequence[Any]) -> tuple[Results, float]:
    """Each code's answers, and their seconds. The codes take turns, as a server's users would."""
    results: Results = {code: [] for code in codes}
    start = time.perf_counter()
    for prompt in prompts:
        for code in codes:
            results[code].append(answer(prompt, code))
    return results, time.perf_counter() - start


def ask(server: Server, switches: bool, limit: int, prompt: Any, code: int | None) -> Answer:
    request: dict[str, Any] = {"temperature": 0, "max_tokens": limit}
    if switches and code:
        request["lora"] = [{"id": code - 1, "scale": 1}]
    if isinstance(prompt, str):
        answer = server.ask("/v1/completions", request | {"prompt": prompt})
        return answer["choices"][0]["text"], answer["usage"]["completion_tokens"]
    # The thoughts stay in the text, as in freetf's.
    answer = server.ask("/v1/chat/completions", request | {"messages": prompt, "reasoning_format": "none"})
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def servers(lines: list[str], codes: Sequence[Any]) -> Iterator[tuple[list[str], Sequence[Any]]]:
    """The arguments of each server that the codes need, but for its address, and the codes that it has."""
    (command,) = (shlex.split(line) for line in lines if line.startswith(f"{SERVER} "))
    arguments = command[1 : command.index("--host")]
    arguments += ["--device", "none", "--threads", str(torch.get_num_threads()), "--ctx-size", "4096"]
    if "--control-vector" not in arguments:
        yield arguments, codes
        return
    for code in codes:
        yield [word.replace("code-0.gguf", f"code-{code}.gguf") for word in arguments], [code]


def print_row(name: str, size: str, results: Results, wanted: Results, seconds: float) -> None:
    equal = [sum(a[0] == b[0] for a, b in zip(results[code], wanted[code], strict=True)) for code in wanted]
    tokens = sum(count for answers in results.values() for _, count in answers)
    print(f"| {name} | {size} | {', '.join(map(str, equal))} | {tokens / seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run or a model folder")
    parser.add_argument("prompts", help="a file as `freetf generate --prompts` takes it")
    parser.add_argument("--count", type=int, default=20, help="how many of the prompts")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--dtypes", nargs="+", default=["f32", "f16", "q8_0"])
    options = parser.parse_args()
    model, tokenizer = freetf.load(options.run)
    prepare_for_decoding(model)  # as `freetf generate` does
    chats, limit = model.config.chat_template is not None, options.max_new_tokens
    prompts = [row.arguments(chats, None)[0] for row in read_prompts(options.prompts)[: options.count]]
    codes: list[int | None] = [*range(model.config.n_codes)] or [None]

    def generate(prompt: Any, code: int | None) -> Answer:
        (done,) = freetf.generate(model, tokenizer, [prompt], temperature=0, max_new_tokens=limit, code=code)
        return done.text, len(done.log_probs)

    print(f"{len(prompts)} prompts, at most {limit} new tokens, {torch.get_num_threads()} threads\n")
    print("| engine | MB | equal answers, by code | tokens a second |\n|---|---|---|---|")
    generate(prompts[0], codes[0])  # the first call imports the template's renderer
    wanted, seconds = timed(generate, prompts, codes)
    print_row("freetf, float32", "", wanted, wanted, seconds)
    reports = []
    for dtype in options.dtypes:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, dtype)
            lines = export_model(options.run, folder, "gguf", dtype=dtype)
            reports.append(f"{dtype}: {lines[1]}")
            results: Results = {}
            seconds = 0.0
            for arguments, served in servers(lines, codes):
                with serving(folder, arguments) as server:
                    part, spent = timed(partial(ask, server, len(served) > 1, limit), prompts, served)
                results, seconds = results | part, seconds + spent
            size = (folder / "model.gguf").stat().st_size / 1e6
        print_row(f"{SERVER}, {dtype.upper()}", f"{size:.0f}", results, wanted, seconds)
    print("", *reports, sep="\n")


if __name__ == "__main__":
    main()
