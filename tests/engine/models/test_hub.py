"""Fetching from a small hub on this machine, and doing without it."""

import hashlib
import json
import logging
import shutil
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

import creche
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.text.prompts import Chat
from creche.engine.text.tokenizer import HubTokenizer
from support.pooling import save_modules

COMMIT, TOKEN = "0" * 40, "hf_" + "secret"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder` under every name, to those who have the token."""

    def do_GET(self):
        folder, path = self.server.folder, unquote(self.path.partition("?")[0])
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        given, status = self.headers.get("Authorization", ""), 200
        if given != f"Bearer {TOKEN}":
            status, body = 403, json.dumps({"error": f"{given} is not known"}).encode()
        elif "/tree/" in path:
            entries = [{"type": "file", "path": n, "oid": "1" * 40, "size": len(b)} for n, b in files.items()]
            body = json.dumps(entries).encode()
        elif "/api/" in path:
            body = json.dumps({"id": "org/model", "sha": COMMIT}).encode()
        else:
            body = files[path.partition(f"{COMMIT}/")[2]]
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def repository(tiny_llama, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "repository")
    for name in (
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "onnx/a.json",
        "results.json",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, url = folder, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield folder
        server.shutdown()


@pytest.fixture
def find(repository, tmp_path):
    usual = {"download_dir": str(tmp_path / "cache"), "hf_token": TOKEN, "use_tqdm_on_load": False}
    return lambda **options: find_checkpoint("org/model", creche.Options(**usual | options))


@pytest.mark.parametrize("tokenizer", [None, "org/other"])
def test_the_token_fetches_the_weights_and_every_chat_template_and_no_other_folder(repository, find, tokenizer):
    (repository / "model.safetensors").rename(repository / "gptq_model-4bit[1].safetensors")
    (repository / "consolidated.safetensors").write_text("as large again")
    checkpoint = find(tokenizer=tokenizer)
    assert list(checkpoint.folder.glob("*.safetensors")) == list(checkpoint.files)
    assert not (checkpoint.folder / "onnx").exists()
    render, messages = HubTokenizer(checkpoint.tokenizer_folder).render, [{"role": "user", "content": "hi"}]
    assert render(Chat(messages)) == "chat_template.jinja"
    assert render(Chat(messages, tools=[{"type": "function", "function": {"name": "f"}}])).endswith("use.jinja")


def test_a_repository_in_another_format_is_refused_without_a_download(repository, find, tmp_path):
    shutil.rmtree(repository)
    repository.mkdir()
    (repository / "model.gguf").write_text("large")
    with pytest.raises(creche.StartupError, match="GGUF"):
        find()
    assert not list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize("token", ["hf_" + "wrong", "hf_" + "wrong\nline"])
def test_a_token_that_fails_is_never_shown(find, caplog, token):
    caplog.set_level(logging.INFO)
    with pytest.raises(creche.StartupError, match="--hf-token") as caught:
        find(hf_token=token)
    assert "hf_wrong" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_offline_a_cache_may_lack_only_what_decides_no_answer(find, monkeypatch, tmp_path, revision):
    online = find()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (online.folder / "results.json").unlink()
    assert find(revision=revision) == online
    for name in "generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors":
        (online.folder / name).rename(tmp_path / "aside")
        with pytest.raises(creche.StartupError, match=f"lacks .*{name.removeprefix('model.')}.*no answer"):
            find(revision=revision)
        (tmp_path / "aside").rename(online.folder / name)
    (online.folder / "chat_template.jinja").unlink()
    assert find(revision=revision, chat_template="{{ 1 }}") == online


def test_the_files_that_say_how_to_pool_are_fetched_and_missed_offline(repository, find, monkeypatch, tmp_path):
    save_modules(repository, "Pooling", pooling={"pooling_mode": "max"})
    online = find()
    assert online.config.pooler.method == "max"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find() == online
    for name in "modules.json", "1_Pooling/config.json":
        (online.folder / name).rename(tmp_path / "aside")
        with pytest.raises(creche.StartupError, match=r"lacks .*json.*no answer"):
            find()
        (tmp_path / "aside").rename(online.folder / name)
