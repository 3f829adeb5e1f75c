"""Loading from a hub on loopback, which may be busy or down, and may move on to another revision."""

import hashlib
import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file, save_file

from anchordlm import InputError, Policy, load_backbone, load_policy
from anchordlm.backbones.backbone import add_denoiser, add_weight_head, denoiser_shape
from anchordlm.backbones.loading import load_model, save_backbone
from anchordlm.backbones.spec import DenoiserSpec, describe
from anchordlm.causal_lm.local import load_causal_lm

FIRST, SECOND = "a" * 40, "b" * 40
CPU = torch.device("cpu")
IDS = torch.tensor([[5, 2, 9, 2]])


class Hub(BaseHTTPRequestHandler):
    """Serves `server.models`, by name and commit, and answers `server.failing[file]` in place of such a file."""

    def do_GET(self):
        self.server.requests.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, action, revision, file = (
            "/".join(parts[:2]),
            "".join(parts[2:3]),
            "".join(parts[3:4]),
            "/".join(parts[4:]),
        )
        failing = self.server.failing
        if status := failing.get(file if action == "resolve" else action, failing.get("*")):
            return self.answer(status)
        if name not in self.server.models:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commits = self.server.models[name]
        commit = revision if revision in commits else [*commits][-1]
        folder, headers = Path(commits[commit]), {"X-Repo-Commit": commit}
        if not (folder / file).exists():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            body = (folder / file).read_bytes()
            return self.answer(200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body)
        tree = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0"} for path in folder.iterdir()
        ]
        return self.answer(200, body=json.dumps(tree if action == "tree" else {"id": name, "sha": commit}).encode())

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.failing, server.requests = {}, {}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it is made again, with this endpoint
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


@pytest.fixture(scope="module")
def two_stages(model_folder, tmp_path_factory):
    """A backbone with a chat template, a denoiser and a weight head."""
    checkpoint = describe(model_folder("modernbert"))
    checkpoint.codec.tokenizer.chat_template = "{{ messages[0].content }}<answer>"
    model, shape = load_model(checkpoint, CPU, torch.float32), denoiser_shape(checkpoint.config, 1)
    for weight in (*add_denoiser(model, shape).parameters(), *add_weight_head(model).parameters()):
        torch.nn.init.normal_(weight, std=0.2)
    folder = tmp_path_factory.mktemp("two_stages") / "backbone"
    checkpoint = replace(checkpoint, denoiser=DenoiserSpec(shape, None))
    save_backbone(model, model.state_dict(), checkpoint, folder, {})
    return folder


def save_adapter(base, folder):
    checkpoint = describe(str(base))
    model = load_model(checkpoint, CPU, torch.float32)
    inject_adapter_in_model(LoraConfig(target_modules=["Wqkv"], init_lora_weights=False), model)
    save_backbone(model, model.state_dict(), checkpoint, folder, {})
    return folder


def retrained(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    save_file({key: 2 * weight for key, weight in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def outputs(name, **options):
    backbone = load_backbone(name, "cpu", **options)
    return backbone.logits(IDS).tolist(), backbone.codec.canvas("hello", 4), backbone.codec.predicts_weights


def test_a_mirrors_bare_404_means_that_the_model_lacks_the_file(server, model_folder):
    server.models["org/tiny"] = {FIRST: model_folder("modernbert")}
    server.failing.update(dict.fromkeys(["anchordlm.json", "adapter_config.json", "added_tokens.json"], 404))
    assert outputs("org/tiny") == outputs("org/tiny") == outputs(model_folder("modernbert"))
    server.failing["*"] = 404
    with pytest.raises(InputError, match="org/other"):
        load_backbone("org/other", "cpu")


def test_a_load_makes_few_requests_and_then_needs_no_hub(server, two_stages, monkeypatch):
    server.models["org/tiny"], wanted = {FIRST: two_stages}, outputs(two_stages)
    assert outputs("org/tiny") == wanted
    assert len(server.requests) == 2 * len([*two_stages.iterdir()]) + 3 == 19  # two for a file, one for each it lacks
    for failing in ({}, {"*": 503}):
        server.requests.clear()
        server.failing = failing
        assert outputs("org/tiny") == wanted and len(server.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert outputs("org/tiny") == wanted and len(server.requests) == 1


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("anchordlm.json", 429),
        ("anchordlm.json", 503),
        ("config.json", 429),
        ("tokenizer.json", 503),
        ("tokenizer_config.json", 500),
        ("chat_template.jinja", 429),
        ("denoiser.safetensors", 503),
        ("weight_head.safetensors", 429),
        ("model.safetensors", 503),
    ],
)
def test_a_busy_hub_is_an_error_and_leaves_no_half_backbone(server, two_stages, monkeypatch, file, status):
    server.models["org/tiny"], server.failing = {FIRST: two_stages}, {file: status}
    with pytest.raises(InputError, match=f"hub is busy or down: it answered {status} when asked for {file}"):
        load_backbone("org/tiny")
    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        load_backbone("org/tiny")
    server.failing = {}
    assert outputs("org/tiny") == outputs(two_stages)


def test_a_card_is_not_taken_for_absent_because_the_rest_is_cached(server, two_stages):
    server.models["org/tiny"] = {FIRST: two_stages}
    huggingface_hub.snapshot_download("org/tiny", ignore_patterns="anchordlm.json")
    server.failing = {"*": 429}
    with pytest.raises(InputError, match="429 when asked for anchordlm"):
        load_backbone("org/tiny")


def test_a_family_loads_from_the_hub_as_from_its_folder(server):
    for family in ("llada", "dream"):
        folder = Path(__file__).parents[1] / "conformance" / family
        server.models[f"org/{family}"] = {FIRST: folder}
        assert outputs(f"org/{family}") == outputs(folder)


def test_a_wrong_name_is_not_called_a_busy_hub(server):
    with pytest.raises(InputError, match="Give a hub id or a model's folder"):
        load_backbone("org/typo")
    with pytest.raises(InputError, match="the hub gives no policy"):
        load_policy("org/typo")


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors", "anchordlm.json"])
def test_a_busy_hub_is_an_error_for_an_adapter(server, model_folder, tmp_path, file):
    adapter = save_adapter(model_folder("modernbert"), tmp_path / "adapter")
    server.models["org/lora"], server.failing = {FIRST: adapter}, {file: 503}
    for name, options in (("org/lora", {}), (model_folder("modernbert"), {"adapter": "org/lora"})):
        with pytest.raises(InputError, match=f"503 when asked for {file}"):
            load_backbone(name, **options)
    server.failing = {}
    assert outputs("org/lora") == outputs(adapter)


def test_a_causal_lm_loads_from_shards_or_says_that_the_hub_is_busy(server, model_folder, tmp_path):
    model = load_causal_lm(model_folder("llama"), CPU, torch.float32)
    folder = shutil.copytree(model_folder("llama"), tmp_path / "sharded", ignore=shutil.ignore_patterns("model.*"))
    model.save_pretrained(folder, max_shard_size="60KB")
    shard = max(folder.glob("model-*")).name
    for file in ("generation_config.json", shard):
        server.models["org/causal"], server.failing = {FIRST: folder}, {file: 429}
        with pytest.raises(InputError, match=f"429 when asked for {file}"):
            load_causal_lm("org/causal", CPU, torch.float32)
    server.failing = {}
    assert torch.equal(load_causal_lm("org/causal", CPU, torch.float32)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("failing", ["anchordlm.json", "tree", "training_tasks.jsonl"])
def test_a_busy_hub_is_an_error_for_a_policy(server, backbone, model_folder, tmp_path, failing):
    policy = Policy.from_model(model_folder("llama"), backbone)
    policy.save(tmp_path / "policy")
    server.models["org/policy"], server.failing = {FIRST: tmp_path / "policy"}, {failing: 429}
    with pytest.raises(InputError, match="hub is busy or down: it answered 429"):
        load_policy("org/policy")
    server.failing = {}
    card = load_policy("org/policy").card
    server.failing = {"*": 503}
    assert load_policy("org/policy").card == card == policy.card


def test_an_adapter_gets_the_revision_that_it_was_trained_on(server, model_folder, tmp_path):
    base = model_folder("modernbert")
    server.models["org/base"] = {FIRST: base}
    adapter = save_adapter("org/base", tmp_path / "adapter")
    wanted = outputs(adapter)
    server.models["org/base"][SECOND] = retrained(base, tmp_path / "second")
    assert outputs(adapter) == outputs("org/base", adapter=adapter) == outputs(base, adapter=adapter) == wanted
    assert outputs("org/base") != outputs("org/base", revision=FIRST) == outputs(base)
    for name, options in (("org/base", {"revision": SECOND}), (tmp_path / "second", {})):
        with pytest.raises(InputError, match=f"other weights.*org/base at the revision {FIRST}"):
            load_backbone(name, adapter=adapter, **options)


def test_an_adapter_is_refused_on_a_folder_that_was_retrained(model_folder, tmp_path):
    base = shutil.copytree(model_folder("modernbert"), tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter")
    retrained(model_folder("modernbert"), base)
    with pytest.raises(InputError, match="other weights than those that the adapter"):
        load_backbone(adapter)
    assert outputs(model_folder("modernbert"), adapter=adapter) != outputs(model_folder("modernbert"))


def test_an_adapter_from_the_hub_runs_no_code_that_its_card_names(server, model_folder, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    adapter = save_adapter(model_folder("modernbert"), tmp_path / "adapter")
    card = json.loads((adapter / "anchordlm.json").read_text())
    (adapter / "anchordlm.json").write_text(json.dumps(card | {"base_options": {"family": f"{tmp_path}/theirs.py:F"}}))
    server.models["org/lora"] = {FIRST: adapter}
    with pytest.raises(InputError, match="would run the code"):
        load_backbone("org/lora")
    assert not (tmp_path / "ran").exists()
