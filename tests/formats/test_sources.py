"""Where `load` finds its files, and configs and indexes as people have edited them."""

import hashlib
import http.server
import json
import threading

import pytest
import torch
from published_files import build, edit_config, logits, pretrained, write, written
from support import error, llama

import fp8bridge
from fp8bridge import Fp8Config

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on this machine, whose main branch moves on after the first request."""
    from huggingface_hub import constants

    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "/resolve/" not in self.path:  # on a new machine, huggingface_hub first asks for a list of its own
                self.send_error(404)
                return b""
            revision, name = self.path.split("/")[-2:]
            commit = {"main": NEW if requests else OLD, "v2": NEW}.get(revision, revision)
            requests.append((name, self.headers["Authorization"]))
            body = path.read_bytes() if (path := tmp_path / commit / name).is_file() else b""
            self.send_response(200 if body else 404)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for key, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["config.json"])
    for seed, commit in enumerate((OLD, NEW)):
        llama(seed).save_pretrained(tmp_path / commit)
    yield requests
    server.shutdown()


@pytest.mark.parametrize(("options", "seed"), [({}, 0), ({"revision": "v2", "token": "secret"}, 1)])
def test_all_files_come_from_one_commit(hub, options, seed):
    fp8bridge.load(model := llama(5), "org/model", **options)
    assert torch.equal(logits(model), logits(llama(seed)))
    assert {header for _, header in hub} == {"Bearer secret" if options else None}


def test_a_format_that_is_not_fp8_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    (tmp_path / OLD / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(fp8bridge.Error, match=r"hf_quant_config\.json is quantized to NVFP4"):
        fp8bridge.load(llama(), "org/model")
    assert {name for name, _ in hub} == {"config.json", "hf_quant_config.json"}


def test_a_folder_has_no_revision(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(fp8bridge.Error, match="revision= is for a name on the Hub"):
        fp8bridge.load(llama(), tmp_path, revision="v1")


@pytest.mark.parametrize("name", ["../other/model.safetensors", "{other}/model.safetensors", "..\\x", "", None, 3])
def test_an_index_names_only_files_in_its_folder(tmp_path, name):
    llama().save_pretrained(tmp_path / "other")
    (folder := tmp_path / "model").mkdir()
    name = name.format(other=tmp_path / "other") if isinstance(name, str) else name
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight": name}}))
    with pytest.raises(fp8bridge.Error, match=r"index\.json puts a\.weight in .*no file in its folder"):
        fp8bridge.load(llama(), folder)


@pytest.mark.parametrize(
    ("convention", "key", "value", "is_plain"),
    [
        *(("hub-block", "weight_block_size", each, True) for each in ([128.0, 128.0], ["128", "128"], "128x128")),
        *(("hub-block", "weight_block_size", each, False) for each in (128, [128], [128.5, 128], [0, 128], [True, 1])),
        ("hub-block", "quant_method", ["fp8"], False),
        ("compressed-row", "config_groups", "all", False),
        ("compressed-row", "kv_cache_scheme", 8, False),
        ("fbgemm", "activation_scale_ub", "1200", True),
        ("fbgemm", "activation_scale_ub", "high", False),
        ("quark", "algo_config", [1], False),
    ],
)
def test_an_odd_value_is_taken_or_named(tmp_path, convention, key, value, is_plain):
    folder = write(model := build("llama", 128), convention, tmp_path)
    edit_config(folder, quantization_config=written(folder)[1]["quantization_config"] | {key: value})
    if is_plain:
        fp8bridge.load(model, folder)
        assert error(logits(model), logits(pretrained(tmp_path / "twin"))) < 1e-6
    else:
        with pytest.raises(fp8bridge.Error, match=rf"config\.json, {key} is "):
            fp8bridge.load(model, folder)


@pytest.mark.parametrize("options", [lambda: {"quantization_config": Fp8Config()}, dict], ids=["config", "plain"])
def test_modelopts_config_without_a_method(tmp_path, options):
    folder = write(build("llama", 128), "hub-static", tmp_path)
    edit_config(folder, quantization_config={"quant_algo": "FP8", "kv_cache_scheme": "FP8", "producer": {}})
    fp8bridge.patches.enable(["transformers-fp8-files"])
    assert error(logits(pretrained(folder, **options())), logits(pretrained(tmp_path / "twin"))) < 1e-5
