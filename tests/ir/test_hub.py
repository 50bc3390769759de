"""`hf://` addresses, with the real client and a stand-in for the hub on the loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import onnx
import pytest
from huggingface_hub import constants

import specc
from specc.cli import main
from tests import seq2seq
from tests.decoders import plain, save_with_tokenizer
from tests.sharding import model

REFUSALS = {"gated": (403, "GatedRepo"), "private": (401, "RepoNotFound"), "down": (500, "")}


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The repository me/repo has a folder for each revision, named after it with `+` for `/`."""

    def answer(self):
        _, name, verb, revision, *path = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        if name in REFUSALS:
            return REFUSALS[name][0], {"X-Error-Code": REFUSALS[name][1]}, b""
        commits = {folder: digest(folder.name.encode()) for folder in self.server.root.iterdir()}
        named = [folder for folder in commits if unquote(revision).replace("/", "+") in (folder.name, commits[folder])]
        if not named:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {str(file.relative_to(named[0])): file.read_bytes() for file in named[0].rglob("*") if file.is_file()}
        if verb == "resolve":
            data = files[unquote("/".join(path))]
            return 200, {"X-Repo-Commit": commits[named[0]], "ETag": digest(data)}, data
        tree = [{"type": "file", "path": file, "size": len(data), "oid": digest(data)} for file, data in files.items()]
        return 200, {}, json.dumps(tree if verb == "tree" else {"id": "me/repo", "sha": commits[named[0]]}).encode()

    def do_HEAD(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("repo/main").mkdir(parents=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, endpoint = tmp_path / "repo", f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish(path, output="y"):
    (file := Path("repo", path)).parent.mkdir(parents=True, exist_ok=True)
    source = model(f"g (float[2,4] x) => (float[2,4] {output}) {{ {output} = MatMul(x, w) }}", w=(4, 4))
    onnx.save(source, file, save_as_external_data=True, location=f"{file.name}_data", size_threshold=0)


def publish_decoder():
    """Its tokenizer is at the top, and its generation settings are both there and beside it."""
    top, inner = Path("repo/main"), Path("repo/main/cpu/v1.5")
    inner.mkdir(parents=True)
    save_with_tokenizer(plain(), top, generation_config={"eos_token_id": 1}).rename(inner / "model.onnx")
    (inner / "generation_config.json").write_text('{"eos_token_id": 2}')


def test_a_repository_or_one_of_its_folders(hub, capfd):
    publish("main/int4/model.onnx")
    assert specc.compile("hf://me/repo", "bundle", tp=2, verify=True).verification.error < 1e-6
    assert capfd.readouterr().err == ""
    publish("two/int4/model.onnx")
    publish("two/int8/model.onnx", "z")
    assert "z" in specc.check("hf://me/repo@two/int8/", tp=2).nodes
    with pytest.raises(specc.SpeccError, match=r"name one\n  hf://me/repo@two/int4/model.onnx"):
        specc.check("hf://me/repo@two", tp=2)


@pytest.mark.parametrize(
    ("revision", "folder"), [("v2", "v2"), ("refs/pr/7", "refs+pr+7"), ("a%2Fb", "a+b"), (digest(b"old"), "old")]
)
def test_a_revision(hub, revision, folder):
    publish("main/model.onnx")
    publish(f"{folder}/model.onnx", "z")
    assert "z" in specc.check(f"hf://me/repo@{revision}/model.onnx", tp=2).nodes


def test_each_text_file_comes_from_the_nearest_folder(hub):
    publish_decoder()
    specc.compile("hf://me/repo", "bundle", tp=2)
    assert Path("bundle/tokenizer.json").read_text() == Path("repo/main/tokenizer.json").read_text()
    assert Path("bundle/generation_config.json").read_text() == '{"eos_token_id": 2}'


def test_a_tokenizer_from_a_repository(hub):
    publish_decoder()
    shutil.copy("repo/main/tokenizer.json", "repo/main/cpu/v1.5")
    specc.compile(plain(), "bundle", tp=2, tokenizer="hf://me/repo@main/cpu/v1.5")
    assert Path("bundle/tokenizer.json").is_file()


@pytest.mark.parametrize("is_switched_off", [True, False])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, is_switched_off):
    publish_decoder()
    specc.compile("hf://me/repo", "online", tp=2)
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_switched_off)
    specc.compile("hf://me/repo", "offline", tp=2)
    assert Path("offline/manifest.json").read_text() == Path("online/manifest.json").read_text()
    with pytest.raises(specc.OutsideError, match="HF_HUB_OFFLINE" if is_switched_off else "refused"):
        specc.check("hf://me/other", tp=2)


def test_a_cache_that_lacks_the_text_files_makes_no_bundle_without_them(hub, monkeypatch):
    publish_decoder()
    specc.check("hf://me/repo", tp=2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(specc.OutsideError, match="the cache lacks"):
        specc.compile("hf://me/repo", "bundle", tp=2)


def test_a_cache_that_another_program_filled(hub, monkeypatch):
    publish("main/model.onnx")
    for file in ("model.onnx", "model.onnx_data"):
        huggingface_hub.hf_hub_download("me/repo", file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "y" in specc.check("hf://me/repo", tp=2).nodes


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("me", 1, "is written hf://owner/repo"),
        ("me/repo@/model.onnx", 1, "is written hf://owner/repo"),
        ("datasets/me/repo", 1, "is written hf://owner/repo"),
        ("me/repo/modle.onnx", 1, 'no file "modle.onnx"\n  nearest: "model.onnx"'),
        ("me/repo@v9", 1, "no such branch"),
        ("me/private", 1, "no such repository, or it is private"),
        ("me/gated/model.onnx", 3, "ask for access"),
        ("me/down", 3, "500"),
    ],
)
def test_errors_give_their_cause(hub, capsys, address, status, cause):
    publish("main/model.onnx")
    assert main(["inspect", f"hf://{address}"]) == status
    assert cause in capsys.readouterr().err


def test_only_the_graphs_of_one_type_are_downloaded(hub):
    for suffix in ("", "_q4"):
        seq2seq.save(Path("repo/main/onnx"), suffix=suffix)
    seq2seq.save(Path("repo/main/onnx"), is_merged=False)
    specc.verify(specc.compile("hf://me/repo", "bundle", tp=2, dtype="q4"), "hf://me/repo")
    assert {path.name for path in Path("cache").rglob("*.onnx")} == {
        "encoder_model_q4.onnx",
        "decoder_model_merged_q4.onnx",
    }
