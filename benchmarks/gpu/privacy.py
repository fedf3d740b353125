"""Taking out of a text what its user would not want to publish."""

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.jobs import CHECKOUT

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6  # or the "false" of TOKENIZERS_PARALLELISM would be one
_PATTERNS = {
    r"(?<=://)[^/\s@]+@": "<secret>@",
    r"/(?:home|Users)/[^/\s'\"]+": "~",
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)": "<address>",
}


def scrub(text: str) -> str:
    """Without the environment's secrets, private folders, addresses, and the user's and host's names."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<secret>") if len(secret) >= _SHORTEST_SECRET else text
    folders = {os.path.expanduser("~"): "~", str(CHECKOUT): "<clone>", sys.prefix: "<python>"}  # noqa: PTH111
    forms = {str(f): mark for path, mark in folders.items() for f in (Path(path), Path(path).resolve())}
    for folder in sorted(forms.keys() - {"/", "/usr", "/usr/local"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w>]){re.escape(folder)}(?![\w-])", forms[folder], text)
    for pattern, mark in _PATTERNS.items():
        text = re.sub(pattern, mark, text)
    for name, mark in _names().items():
        text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9])", mark, text)
    return text


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return {name: mark for name, mark in names.items() if name}
