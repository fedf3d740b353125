"""As much of the Hugging Face hub as reading one dataset takes, on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "mock/corpus"


class MockHub(ThreadingHTTPServer):
    """`fails(path)` is asked for each request, and may answer with a status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests, self.fails = {}, [], lambda path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, files):
        sha = hashlib.sha1(repr([self.url, files]).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def answer(self, path, query, body):
        """The status, the content, and the commit."""
        api = re.fullmatch(f"/api/datasets/{NAME}(?:/([\\w-]+)/([^/]+)/?(.*))?", path)
        if not (found := api or re.fullmatch(f"/datasets/{NAME}/(resolve)/([^/]+)/(.*)", path)):
            return 404, b"", ""
        verb, revision, rest = found.groups()
        sha = list(self.commits)[-1] if revision in (None, "main") else revision
        files = self.commits[sha]
        folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
        entries = [{"type": "directory", "path": name, "oid": sha} for name in folders]
        entries += [{"type": "file", "path": n, "oid": sha, "size": len(data)} for n, data in files.items()]
        if verb == "resolve":
            return (200, files[rest], sha) if rest in files else (404, b"", sha)
        if verb == "tree" and rest and rest not in folders:
            return 404, b"", sha
        if verb == "tree":
            deep = query.get("recursive", [""])[0].lower() == "true"
            pattern = re.escape(f"{rest}/".lstrip("/")) + (".+" if deep else "[^/]+")
            value = [entry for entry in entries if re.fullmatch(pattern, entry["path"])]
        elif verb == "paths-info":
            value = [entry for entry in entries if entry["path"] in parse_qs(body)["paths"]]
        else:
            value = {"id": NAME, "sha": sha, "siblings": [{"rfilename": name} for name in files]}
        return 200, json.dumps(value).encode(), sha


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, body = unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append(path)
        status, content, sha = self.server.answer(path, parse_qs(url.query), body)
        headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if failure := self.server.fails(path):
            status, content, headers = failure, b"", {}
        elif status == 404:
            headers["X-Error-Code"] = "EntryNotFound" if sha else "RepoNotFound"
        elif span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            status, content = 206, content[int(span[1]) : int(span[2] or len(content)) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass
