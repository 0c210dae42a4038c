"""A hub on the loopback interface, which serves folders under repository names and can fail on purpose."""

import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from circuit_claims.files import sha256


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.faults = {}
        """By file name: an HTTP status, "truncated" or "dropped"."""
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve(self, name, folder, commit="a" * 40):
        self.repositories[name] = folder, commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@contextmanager
def online(monkeypatch):
    """Points huggingface_hub at a new Hub."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import reset_sessions

    with Hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert hf_hub_url("a/b", "c").startswith(server.url)  # before going online
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        reset_sessions()
        yield server
    reset_sessions()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, _, rest = unquote(urlparse(self.path).path)[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        folder, commit = self.server.repositories.get(name, (None, None))
        fault = self.server.faults.get(file)
        if isinstance(fault, int):
            return self._reply(fault, {"X-Error-Code": "GatedRepo"} if fault in (401, 403) else {})
        if folder is None or revision not in ("main", commit):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound" if folder else "RepoNotFound"})
        if not (path := folder / file).is_file():
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        size = path.stat().st_size
        if self.command == "GET" and fault == "dropped":
            return self.connection.close()
        short = self.command == "GET" and fault == "truncated"
        etag = sha256(f"{name}/{file}/{size}")
        self._reply(
            200,
            {"X-Repo-Commit": commit, "ETag": f'"{etag}"', "Content-Length": size // 2 if short else size},
        )
        if self.command == "GET":
            self.server.downloads.append(f"{name}/{file}")
            with path.open("rb") as source:
                self.wfile.write(source.read(size // 2)) if short else shutil.copyfileobj(source, self.wfile)

    do_HEAD = do_GET

    def _reply(self, status, headers):
        self.send_response(status)
        for key, value in ({"Content-Length": 0} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
