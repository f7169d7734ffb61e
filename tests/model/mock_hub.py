"""A hub on loopback that serves folders as repositories and records what it is asked."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos: dict[str, Path] = {}
        self.revisions: dict[tuple[str, str], Path] = {}  # by repository and branch, but for main
        self.gated: set[str] = set()  # their files are listed, but with no digests, and not served
        self.honours_ranges = True
        self.requests: list[str] = []
        self.downloads: list[str] = []  # the files that were fetched whole

    def files(self, repo: str, revision: str = "main") -> dict[str, bytes] | None:
        """The files of a branch or a commit, or None if there is none such."""
        branches = {name: at for (of, name), at in self.revisions.items() if of == repo}
        for name, folder in (branches | {"main": self.repos[repo]}).items():
            if revision in (name, _commit(files := self._read(folder))):
                return files
        return None

    def _read(self, folder: Path) -> dict[str, bytes]:
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def weight_downloads(self) -> list[str]:
        return sorted(name for name in self.downloads if _is_large(name))


def point_at(monkeypatch: pytest.MonkeyPatch, port: int) -> None:
    """What HF_ENDPOINT does, but after huggingface_hub has been imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


def use_caches(monkeypatch: pytest.MonkeyPatch, folder: Path) -> None:
    """Act as a machine whose caches are all under `folder`."""
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(folder / "pipeline"))


@contextmanager
def serving(monkeypatch: pytest.MonkeyPatch, caches: Path) -> Iterator[MockHub]:
    with MockHub() as hub:
        point_at(monkeypatch, hub.server_port)
        use_caches(monkeypatch, caches)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _commit(files: dict[str, bytes]) -> str:
    return hashlib.sha1(b"".join(files.values())).hexdigest()


def _is_large(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf"))


def _etag(name: str, data: bytes) -> str:
    return hashlib.new("sha256" if _is_large(name) else "sha1", data).hexdigest()


def _tree_entry(name: str, data: bytes, gated: bool) -> dict:
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if _is_large(name):
        digest = "*" * 64 if gated else _etag(name, data)
        entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
        entry |= {"xetHash": digest} if gated else {}
    return entry


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(unquote(path))
        words = list(map(unquote, path.removeprefix("/api/models").strip("/").split("/")))
        repo, rest = "/".join(words[:2]), words[2:]
        if repo not in hub.repos:
            return self._reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if (files := hub.files(repo, *rest[1:2])) is None:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = _commit(files)
        if rest[:1] == ["tree"]:
            tree = [_tree_entry(name, data, repo in hub.gated) for name, data in files.items()]
            return self._reply(200, json.dumps(tree).encode(), {})
        if path.startswith("/api/"):
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, json.dumps(info).encode(), {})
        if repo in hub.gated:
            status = 403 if "Authorization" in self.headers else 401
            return self._reply(status, b"", {"X-Error-Code": "GatedRepo"})
        name, headers = "/".join(rest[2:]), {"X-Repo-Commit": commit}
        if name not in files:
            return self._reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        data, wanted = files[name], self.headers.get("Range")
        headers["ETag"] = f'"{_etag(name, data)}"'
        if wanted and hub.honours_ranges:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self._reply(206, data[first : last + 1], headers)
        if self.command == "GET" and not wanted:
            hub.downloads.append(name)
        return self._reply(200, data, headers)

    do_HEAD = do_GET

    def _reply(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may hang up once it has a header
                self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Stay quiet."""
