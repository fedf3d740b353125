"""llama.cpp's server on loopback, for as long as a check or a benchmark needs it."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from freetf.errors import UserError

SERVER = "llama-server"
HOST = "127.0.0.1"
PATIENCE = 1800  # seconds for the start, and for an answer: a large model may come from a slow disk
_CURE = "Update llama.cpp, or take it off the PATH to export without its check."


@dataclass
class Server:
    """A client of a running server."""

    port: int
    key: str  # keeps the machine's other users out

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON answer to a GET, or to a POST of `body`."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=PATIENCE)) as connection:  # by no proxy
                connection.request(method, path, data, {"Authorization": f"Bearer {self.key}"})
                response = connection.getresponse()
                answer = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise UserError(f"{SERVER} did not answer {path} ({error}). {_CURE}") from error
        if response.status != 200:
            raise UserError(f"{SERVER} refused {path}: {answer[:300]}. {_CURE}")
        return json.loads(answer)


@contextmanager
def serving(folder: Path, arguments: Sequence[str]) -> Iterator[Server]:
    """A server on a free port, started with these `arguments` in `folder`, and ready."""
    with socket.socket() as free:
        free.bind((HOST, 0))
        server = Server(free.getsockname()[1], secrets.token_hex())
    command = [SERVER, *arguments, "--host", HOST, "--port", str(server.port)]
    # The user's LLAMA_ variables are options too, and may name another model.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["LLAMA_API_KEY"] = server.key
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        try:
            if not _becomes_ready(server, process):
                log.seek(0)
                raise UserError(f"{SERVER} did not start:\n{''.join(log.readlines()[-8:])}{_CURE}")
            yield server
        finally:
            process.kill()


def _becomes_ready(server: Server, process: subprocess.Popen) -> bool:
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(UserError):  # until the model is loaded
            return bool(server.ask("/props"))
        time.sleep(0.05)
    return False
