"""The few routes of the Hugging Face Hub that snaketune uses, on loopback, with faults to order."""

import hashlib
import json
import re
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def hub_hash(name, content):
    is_large = name.endswith((".safetensors", ".parquet"))
    return hashlib.sha256(content).hexdigest() if is_large else git_hash(content)


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = defaultdict(dict)
        self.tokens = {}
        """By gated repository."""
        self.faults = defaultdict(list)
        """By file name, one for each coming download: a status, "corrupt" or "cut"."""
        self.downloads = Counter()
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, kind="models"):
        """Make a new commit on main."""
        files = {name: c.encode() if isinstance(c, str) else c for name, c in files.items()}
        commit = git_hash(repr([(name, git_hash(c)) for name, c in files.items()]).encode())
        self.commits[kind, repo] |= {commit: (commit, files), "main": (commit, files)}
        return commit

    def publish_preset_data(self):
        """The data sets that the large presets name, with a few bytes in each file."""
        for repo in ("AI-MO/NuminaMath-TIR", "HuggingFaceH4/MATH-500"):
            self.publish(repo, {"train.jsonl": repo, "test.jsonl": f"{repo} test"}, "datasets")
        self.publish("openai/gsm8k", {"main/test-00000-of-00001.parquet": "gsm8k"}, "datasets")

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        if match := API.fullmatch(path):
            kind, repo, route, revision = match.groups()
        elif match := FILE.fullmatch(path):
            kind, repo, revision, name = match.groups()
            route = "file"
        else:
            return self.answer(404)
        revisions = self.server.commits.get((kind or "models", repo))
        if not revisions:
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in revisions:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[revision or "main"]
        if route == "file":
            return self.send_file(repo, commit, name, files)
        body = [describe(*file) for file in files.items()]
        return self.answer(
            200, json.dumps(body if route == "tree" else {"id": repo, "sha": commit})
        )

    do_HEAD = do_GET

    def send_file(self, repo, commit, name, files):
        token = self.server.tokens.get(repo)
        if token and self.headers.get("Authorization") != f"Bearer {token}":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        content, fault = files[name], None
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hub_hash(name, content)}"'}
        if self.command == "GET":
            self.server.downloads[name] += 1
            fault = self.server.faults[name].pop(0) if self.server.faults[name] else None
        if isinstance(fault, int):
            # As a careless proxy might.
            echo = {"X-Error-Message": f"refused {self.headers.get('Authorization')}"}
            return self.answer(fault, headers=echo)
        if fault == "corrupt":
            content = content[:-1] + bytes([content[-1] ^ 1])
        return self.answer(200, content, headers, cut=fault == "cut")

    def answer(self, status, body=b"", headers=None, cut=False):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


def describe(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash(content)}
    if len(digest := hub_hash(name, content)) == 64:
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
    return entry


def folder_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
