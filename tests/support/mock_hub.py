"""A Hub on loopback for the real huggingface_hub client, and sources to publish on it.

Routes, fields and error headers are those that the client sends and reads in hf_api.py,
_commit_api.py, lfs.py and file_download.py. Large files go by Git LFS. The Xet protocol, which is the
real Hub's default, is not served: a Xet V2 repo is only listed as one.

The client's source does not settle these, so they are assumptions:

- a commit on a stale `parentCommit` gets status 412;
- a new repo starts with one commit;
- a refused copy comes back in `failed`, or as a 4xx status;
- the Hub accepts a card's metadata if it parses, its licence is known, and `other` has a name.
"""

import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import torch
import yaml
from huggingface_hub import constants, get_session, hf_api
from tiny import ERNIE, greedy, stock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from exaone_ernie.cli import main

TOKENS = {"hf_alice": "alice", "hf_bob": "bob"}
LICENCES = ("apache-2.0", "mit", "other")
REPO = r"([\w.-]+/[\w.-]+)"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_id(content, algorithm="sha1"):
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest()


def xet_hash(content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "content")).write_bytes(content)
        return pytest.importorskip("hf_xet").hash_files([str(path)])[0].hash


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".model", ".gguf"))


class Refusal(Exception):
    def __init__(self, status, code="", message="refused"):
        self.answer = status, {"error": message}, {"X-Error-Code": code, "X-Error-Message": message}
        if status == 502:  # it comes from a gateway, not from the Hub
            self.answer = status, b"<html><h1>Bad Gateway</h1></html>", {"Content-Type": "text/html"}


@dataclass
class MockRepo:
    private: bool = False
    gated: bool = False
    is_xet_v2: bool = False
    object_ids: str = "sha1"
    commits: dict = field(default_factory=dict)  # id: {path: content}
    refs: dict = field(default_factory=dict)
    large: dict = field(default_factory=dict)  # sha256: content

    def commit(self, files, ref="main"):
        self.refs[ref] = git_id(os.urandom(20), self.object_ids)
        self.commits[self.refs[ref]] = files
        self.large |= {sha256(content): content for name, content in files.items() if is_large(name)}
        return self.refs[ref]

    def at(self, revision):
        commit = self.refs.get(unquote(revision), revision)
        if commit not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit, self.commits[commit]

    @property
    def files(self):
        return self.at("main")[1]


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.log, self.faults, self.downloaded, self.uploaded = {}, [], [], [], []
        self.copies, self.has_xet_hashes, self.lock = True, True, threading.Lock()
        self.limit_headers = {}  # sent with status 429

    def add(self, repo_id, folder, **options):
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.repos[repo_id] = MockRepo(**options)
        self.repos[repo_id].commit(files)
        return self.repos[repo_id]

    def fail(self, pattern, fault, times=1, skip=0, after=False):
        """Matching requests get the status `fault`, in place of their effect or `after` it; a function is called."""
        self.faults.append({"pattern": pattern, "fault": fault, "times": times, "skip": skip, "after": after})

    def inject(self, request, after):
        for rule in self.faults:
            if rule["after"] == after and re.search(rule["pattern"], request):
                rule["skip"] -= 1
                if -rule["times"] <= rule["skip"] < 0:
                    if not callable(rule["fault"]):
                        raise Refusal(rule["fault"])
                    rule["fault"]()

    def writes(self):
        return [line for line in self.log if not line.startswith(("GET", "HEAD", "POST /api/validate"))]

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    ROUTES = {
        r"POST /api/repos/create": "create",
        r"POST /api/validate-yaml": "validate",
        rf"GET /api/models/{REPO}(?:/revision/(.+))?": "info",
        rf"GET /api/models/{REPO}/tree/([^/]+)(?:/(.+))?": "tree",
        rf"POST /api/models/{REPO}/paths-info/(.+)": "paths_info",
        rf"POST /api/models/{REPO}/preupload/(.+)": "preupload",
        rf"POST /api/models/{REPO}/lfs-files/duplicate": "duplicate",
        rf"POST /api/models/{REPO}/commit/(.+)": "commit",
        rf"POST /{REPO}\.git/info/lfs/objects/batch": "batch",
        rf"PUT /storage/{REPO}/(\w+)": "store",
        rf"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)": "resolve",
    }

    def log_message(self, *args):
        pass

    def serve(self):
        hub, url = self.server, urlsplit(self.path)
        request, self.query = f"{self.command} {url.path}", parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.user = TOKENS.get(token)
        with hub.lock:
            hub.log.append(request)
            try:
                if token and not self.user:
                    raise Refusal(401, message="Invalid credentials in Authorization header")
                hub.inject(request, after=False)
                routes = [(name, m) for rule, name in self.ROUTES.items() if (m := re.fullmatch(rule, request))]
                if not routes:
                    raise Refusal(404)
                answer = getattr(self, routes[0][0])(*routes[0][1].groups())
                hub.inject(request, after=True)
            except Refusal as refusal:
                answer = refusal.answer
        status, body, headers = answer if isinstance(answer, tuple) else (200, answer, {})
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        limits = hub.limit_headers if status == 429 else {}
        for key, value in {"Content-Length": len(body), **headers, **limits}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def repo(self, repo_id, write=False):
        repo, is_owner = self.server.repos.get(repo_id), repo_id.startswith(f"{self.user}/")
        if repo is None or (repo.private and not is_owner):
            raise Refusal(404 if self.user else 401, "RepoNotFound")
        if write and not is_owner and "create_pr" not in self.query:
            raise Refusal(403, message="write access is needed")
        return repo

    def entry(self, repo_id, name, content):
        repo = self.repo(repo_id)
        entry = {"type": "file", "path": name, "size": len(content), "oid": git_id(content, repo.object_ids)}
        if is_large(name) and repo.is_xet_v2:
            entry |= {"oid": git_id(b"pointer", repo.object_ids), "xetHash": xet_hash(content)}
        elif is_large(name):
            entry |= {
                "oid": git_id(b"pointer"),
                "lfs": {"oid": sha256(content), "size": len(content), "pointerSize": 1},
            }
            entry |= {"xetHash": sha256(content)[::-1]} if self.server.has_xet_hashes else {}
        return entry

    def create(self):
        asked = json.loads(self.body)
        repo_id = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != self.user:
            raise Refusal(403, message="no rights in this namespace")
        if repo_id in self.server.repos:
            raise Refusal(409)
        self.server.repos[repo_id] = MockRepo(private=asked.get("visibility") == "private")
        self.server.repos[repo_id].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        return {"url": f"{self.server.url}/{repo_id}"}

    def validate(self):
        header = yaml.safe_load(json.loads(self.body)["content"].split("\n---\n")[0])
        if header.get("license") == "other" and not header.get("license_name"):
            return 400, {"errors": [{"message": "license_name is required"}]}, {}
        if header.get("license") not in (None, *LICENCES):
            return 400, {"errors": [{"message": f"license must be one of {LICENCES}"}]}, {}
        return {}

    def info(self, repo_id, revision):
        repo = self.repo(repo_id)
        commit, files = repo.at(revision or "main")
        return {"id": repo_id, "sha": commit, "private": repo.private, "siblings": [{"rfilename": n} for n in files]}

    def tree(self, repo_id, revision, folder):
        files = self.repo(repo_id).at(revision)[1]
        entries = [
            self.entry(repo_id, name, files[name]) for name in files if not folder or name.startswith(f"{folder}/")
        ]
        if folder and not entries:
            raise Refusal(404, "EntryNotFound")
        return entries

    def paths_info(self, repo_id, revision):
        files = self.repo(repo_id).at(revision)[1]
        return [
            self.entry(repo_id, name, files[name]) for name in parse_qs(self.body.decode())["paths"] if name in files
        ]

    def preupload(self, repo_id, revision):
        ignored = self.repo(repo_id, write=True).at(revision)[1].get(".gitignore", b"").decode().split()
        modes = {
            file["path"]: "lfs" if is_large(file["path"]) else "regular" for file in json.loads(self.body)["files"]
        }
        return {
            "files": [
                {"path": name, "uploadMode": mode, "shouldIgnore": any(fnmatch(name, rule) for rule in ignored)}
                for name, mode in modes.items()
            ]
        }

    def batch(self, repo_id):
        repo, objects = self.repo(repo_id), json.loads(self.body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in repo.large:
                wanted["actions"] = {"upload": {"href": f"{self.server.url}/storage/{repo_id}/{wanted['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, repo_id, oid):
        if sha256(self.body) != oid:
            raise Refusal(400)
        self.server.repos[repo_id].large[oid] = self.body
        self.server.uploaded.append(oid)
        return {}

    def duplicate(self, repo_id):
        asked = json.loads(self.body)
        oids = [file["sha256"] for file in asked["files"]]
        if not self.server.copies:
            return {"failed": [{"sha256": oid, "error": "another storage region"} for oid in oids]}
        self.repo(asked["target"]["name"], write=True).large |= {oid: self.repo(repo_id).large[oid] for oid in oids}
        return {"failed": []}

    def commit(self, repo_id, revision):
        repo = self.repo(repo_id, write=True)
        head, files = repo.at(revision)
        header, *operations = map(json.loads, self.body.splitlines())
        if not head.startswith(header["value"].get("parentCommit", "")):
            raise Refusal(412, message="A commit has happened since")
        files = dict(files)
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else repo.large[value["oid"]]
                )
        number = len(repo.refs)
        commit = repo.commit(files, f"refs/pr/{number}" if "create_pr" in self.query else revision)
        url = f"{self.server.url}/{repo_id}"
        return {
            "commitUrl": f"{url}/commit/{commit}",
            "commitOid": commit,
            "pullRequestUrl": f"{url}/discussions/{number}",
        }

    def resolve(self, repo_id, revision, name):
        repo, name = self.repo(repo_id), unquote(name)
        if repo.gated:
            raise Refusal(403, "GatedRepo")
        commit, files = repo.at(revision)
        if name not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        content = files[name]
        etag = sha256(content) if is_large(name) else git_id(content, repo.object_ids)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2]) + 1], headers
        if self.command == "GET":
            self.server.downloaded.append(name)
        return 200, content, headers


@pytest.fixture(name="hub")
def hub_fixture(tmp_path, monkeypatch):
    """Points this process and its children at a mock Hub, logged in as alice, with an empty cache and no pauses."""
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    home = tmp_path / "hf-home"
    environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_alice", "HF_HOME": home, "HF_HUB_CACHE": home / "hub"}
    environment |= {"HF_HUB_DISABLE_XET": 1, "HF_HUB_OFFLINE": 0, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    # The client has read its environment already.
    settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}"}
    settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    monkeypatch.setattr("exaone_ernie.hub_upload.hub_errors.PAUSES", (0, 0, 0))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    client = type(get_session())
    send = client.send

    def send_to_the_mock(self, request, **options):
        if request.url.host != "127.0.0.1":
            pytest.fail(f"a request for {request.url} would have left the machine")
        return send(self, request, **options)

    monkeypatch.setattr(client, "send", send_to_the_mock)
    yield server
    server.stop()


@pytest.fixture
def one_thread():
    """On a busy machine, the threads of a tiny model only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(name="source")
def source_fixture(checkpoint, tmp_path):
    """A sharded ERNIE checkpoint that the test may change."""
    return make_source(checkpoint(ERNIE, shard_bytes=600_000), tmp_path / "source")


def make_tokenizer(template=TEMPLATE):
    """One token for each byte, so that a Korean or Chinese character takes three."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"<{i}>" for i in range(len(symbols), 512)]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>", chat_template=template)


def make_source(checkpoint, folder, template=TEMPLATE):
    """A copy of a checkpoint, with all that an official repo has."""
    shutil.copytree(checkpoint, folder)
    make_tokenizer(template).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "pad_token_id": 0, "repetition_penalty": 1.1}')
    (folder / "LICENSE").write_text("The terms.\n")
    (folder / "README.md").write_text("---\nlanguage: [en, ko]\ntags: [tiny]\n---\n# The source's card\n")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(capsys, *arguments):
    """The one line with which a command fails."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    errors = capsys.readouterr().err
    assert "Traceback" not in errors and errors.splitlines()[-1].startswith("exaone-ernie: error: ")
    return errors.splitlines()[-1]


# For `run_bare`: loads each repo as remote code, generates, saves and reloads. Prints the tokens.
ROUND_TRIP = """
import json, torch
from transformers import AutoModelForCausalLM

def answer(repo):
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True, dtype=torch.float32)
    assert type(model).__module__.startswith("transformers_modules.") and type(model).__name__.startswith("Flash")
    ids = model.generate(torch.arange(3, 23)[None], max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert model.last_backend.kernels == "torch"
    return model, ids.tolist()

for i, repo in enumerate(sys.argv[1:]):
    model, ids = answer(repo)
    model.save_pretrained(f"saved{i}")
    print(json.dumps([ids, answer(f"saved{i}")[1]]))
"""


def assert_round_trips(output, sources):
    """What `ROUND_TRIP` printed is what stock generates from the sources."""
    wanted = [greedy(stock(source), torch.arange(3, 23)[None], 8).tolist() for source in sources]
    assert [json.loads(line) for line in output.splitlines()] == [[ids, ids] for ids in wanted]


def run_bare(script, *arguments, cwd):
    """Runs a script in a fresh process that cannot import the package or any of the optional ones."""
    absent = "import sys; sys.modules.update(dict.fromkeys(['exaone_ernie', 'flash_attn', 'triton', 'numba']))\n"
    environment = os.environ | {"HF_MODULES_CACHE": str(cwd / "modules"), "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", absent + script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stderr
    return done
