"""A stand-in for the Hugging Face hub on loopback, with just the routes that its client needs."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@contextmanager
def serve_hub(repositories, created=None, storage=None, may_delete=True):
    """`repositories` maps names to their files' contents, and takes uploads. Yields the value for HF_ENDPOINT.

    `storage` keeps the weights of every upload by their SHA-256, as the hub does, until they are deleted.
    """

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = unquote(urlsplit(self.path).path.replace("%2F", "-"))
            found = re.fullmatch(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
            api, name, verb, rest = found.groups() if found else (None,) * 4
            files, body = repositories.get(name), None
            if self.command == "POST" and (body := self.upload(path, name, verb, sent)):
                body = json.dumps(body)
            elif path.endswith("/lfs-files/batch") or (path.endswith("/lfs-files") and storage is None):
                body = None
            elif path.endswith("/lfs-files"):
                listed = {"filename": "a.safetensors", "oid": COMMIT, "pushedAt": "2026-01-01T00:00:00.000Z"}
                body = json.dumps([listed | {"fileOid": sha, "size": len(each)} for sha, each in storage.items()])
            elif files is not None and not api:
                body = files.get(rest)
            elif files is not None and verb in (None, "revision"):
                body = json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]})
            elif files is not None and not rest:
                body = json.dumps(
                    [{"type": "file", "path": each, "size": len(files[each]), "oid": COMMIT} for each in files]
                )
            content = body.encode() if isinstance(body, str) else body or b""
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "RepoNotFound" if files is None else "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def upload(self, path, name, verb, sent):
            address = f"http://{self.headers['Host']}"
            if path == "/api/validate-yaml":
                return {"errors": [], "warnings": []}
            if path == "/api/repos/create" and created is not None:
                created.append(request := json.loads(sent))
                repositories.setdefault(name := f"{request['organization']}/{request['name']}", {})
                return {"url": f"{address}/{name}"}
            if verb == "preupload":
                verdict = {"uploadMode": "regular", "shouldIgnore": False}
                return {"files": [{"path": each["path"]} | verdict for each in json.loads(sent)["files"]]}
            if path.endswith("/lfs-files/batch") and storage is not None and may_delete:
                return {"deleted": [len(storage.pop(sha)) for sha in json.loads(sent)["deletions"]["sha"]]}
            if verb == "commit":
                files = dict(repositories[name])
                for line in map(json.loads, sent.splitlines()):
                    if line["key"] == "deletedFile":
                        del files[line["value"]["path"]]
                    elif line["key"] == "file":
                        content = files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                        if storage is not None and line["value"]["path"].endswith(".safetensors"):
                            storage[hashlib.sha256(content).hexdigest()] = content
                repositories[name] = files
                return {"commitUrl": f"{address}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
            return None

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
