"""As much of wandb's server as its client needs, on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """Keeps one run. While `status` is not 200, every request gets that."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.status, self.run, self.history, self.exit_code = 200, {}, {}, None
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def verify_request(self, *_):
        self.requests += 1
        return True

    def rows(self):
        return [self.history[line] for line in sorted(self.history)]

    def stream(self, request):
        chunk = request.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
        self.history |= dict(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
        self.exit_code = request.get("exitcode", self.exit_code)
        return {}

    def query(self, request):
        name, variables = request.get("operationName"), request.get("variables") or {}
        if name == "UpsertBucket":
            self.run |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "p", "name": self.run["project"], "entity": {"id": "e", "name": "team"}}
            bucket = {"id": "b", "name": self.run["name"], "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"http://{self.host}/file"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if name == "RunResumeStatus" and self.run:
            bucket = {
                "id": "b",
                "name": self.run["name"],
                "historyLineCount": len(self.history),
                "historyTail": json.dumps([json.dumps(row) for row in self.rows()[-1:]]),
                "wandbConfig": json.dumps({"t": {}}),
            } | {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "summaryMetrics": "{}"}
            return {"model": {"id": "p", "bucket": bucket | {"config": "{}"}}}
        return {"viewer": {"id": "v", "entity": "team", "username": "user", "flags": "{}"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        server, answer = self.server, {}
        if (status := server.status) == 200:
            answer = {"data": server.query(request)} if self.path == "/graphql" else server.stream(request)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass
