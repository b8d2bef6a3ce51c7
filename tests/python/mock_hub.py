"""A hub on loopback, with the part of Hugging Face's protocol that downloads use."""

import hashlib
import http.server
import threading

COMMIT = "c0ffee" * 6 + "beef"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # By name, each with its files' bytes by name.
        self.tokens = {}  # By the name of a gated repository.
        self.requests = []
        # It may change a file's bytes, or cut them short, as they leave.
        self.on_send = lambda name, data: data
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A reader hangs up once it has a header."""


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def refuse(self, status, code):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def do_GET(self):
        hub = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.requests.append((self.command, name, token))
        if repository not in hub.repositories:
            return self.refuse(404, "RepoNotFound")
        if hub.tokens.get(repository, token) != token:
            return self.refuse(403, "GatedRepo")
        if revision not in ("main", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        if (data := hub.repositories[repository].get(name)) is None:
            return self.refuse(404, "EntryNotFound")
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.command == "GET" and self.wfile.write(hub.on_send(name, data))

    do_HEAD = do_GET  # noqa: N815
