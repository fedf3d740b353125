"""The commands that run an export, and the requests that choose a code. The check uses the same ones."""

import json
import shlex
from pathlib import Path
from typing import Any

from freetf.export.gguf.layout import MODEL, Layout, code_file
from freetf.export.gguf.server import HOST, SERVER

# llama-server's prompt caches can hand one code's keys and values to a request for another.
_NO_CACHES = ["--no-cache-prompt", "--cache-ram", "0"]
# Its attention would otherwise round to 16 bits.
_FLOAT32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]


def run_arguments(layout: Layout, dtype: str, code: int | None, folder: Path = Path()) -> list[str]:
    """The arguments with which any of llama.cpp's programs runs one code."""
    arguments = ["-m", str(folder / MODEL)]
    if code in layout.files:
        arguments += [
            "--lora" if layout.kind == "adapter" else "--control-vector",
            str(folder / code_file(code)),
        ]
    return arguments + _FLOAT32 if dtype == "f32" else arguments


def serve_arguments(layout: Layout, dtype: str, code: int | None, folder: Path = Path()) -> list[str]:
    """The arguments of a server that can answer with `code`. With adapters it is the same for every code."""
    if layout.kind != "adapter":
        return run_arguments(layout, dtype, code, folder)
    # At any other scale, a request that names no code would get the sum of them all.
    adapters = ",".join(f"{folder / code_file(k)}:0" for k in layout.files)
    return [*run_arguments(layout, dtype, None, folder), "--lora-scaled", adapters, *_NO_CACHES]


def code_fields(layout: Layout, code: int | None) -> dict[str, Any]:
    """What a request to that server says to get `code`."""
    if layout.kind == "adapter" and code:
        return {"lora": [{"id": code - 1, "scale": 1}]}
    return {}


def describe_commands(layout: Layout, dtype: str, chats: bool, text_start: str, folder: Path) -> list[str]:
    """Lines for a shell, with comments, that run and serve the export in `folder`."""
    lines = []
    if set(str(folder)) & set(',:"'):  # llama.cpp would cut a list of files at these
        lines, folder = [shlex.join(["cd", str(folder.absolute())])], Path()
    code = layout.codes[1 if layout.kind == "adapter" else 0]
    text = f"{text_start}Hello"
    program = ["llama-cli"] if chats else ["llama-completion", "-no-cnv", "-p", text]
    prompt = {"messages": [{"role": "user", "content": "Hello"}]} if chats else {"prompt": text}
    request = json.dumps(prompt | {"max_tokens": 100} | code_fields(layout, code))
    address = f"http://{HOST}:8080/v1/{'chat/' if chats else ''}completions"
    run, ask = "# Run it", "# Ask it"
    if layout.kind == "adapter":
        run += f" with code 1. Without --lora, {MODEL} is code 0"
        ask += ' for code 1. Code K has the id K - 1, and a request without "lora" gets code 0'
    elif layout.kind == "control":
        run += f" with code {code}. {MODEL} holds no code, so always name one code's file"
    return [
        *lines,
        f"{run}:",
        shlex.join([*program, *run_arguments(layout, dtype, code, folder)]),
        "# Serve it with the OpenAI API:",
        shlex.join([SERVER, *serve_arguments(layout, dtype, code, folder), "--host", HOST, "--port", "8080"]),
        f"{ask}:",
        shlex.join(["curl", address, "-H", "Content-Type: application/json", "-d", request]),
    ]
