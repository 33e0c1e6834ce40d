"""Models on disk: `pull` and `serve` against a mirror on loopback that holds Whisper tiny and one Piper voice."""

import hashlib
import json
import os
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import unquote

import pytest
from caller import BINARY
from conftest import serving
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from mocks import http_server
from test_cli import assert_one_line, free_port, run

COMMIT = "c" * 40
WHISPER = ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
VOICE = "en/en_US/john/medium/en_US-john-medium.onnx"


@pytest.fixture(scope="module")
def whisper():
    return {name: Path(hf_hub_download("openai/whisper-tiny", name)).read_bytes() for name in WHISPER}


class Mirror:
    """Serves `files` as a/b. `faults` holds, for the end of a path, what answers its next requests instead."""

    def __init__(self, folder, files):
        self.folder, self.files, self.faults, self.asked = folder, files, {}, []
        self.etag = lambda name: hashlib.sha256(self.files[name]).hexdigest()
        self.config = folder / "config.toml"
        self.snapshot = folder / f"hub/models--a--b/snapshots/{COMMIT}"
        self.settings = {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub"), "XDG_CACHE_HOME": str(folder)}
        self.settings |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "RUST_LOG": "warn"}
        self.name("a/b")

    def name(self, model):
        hearing = f'hearing = {{ model = "{model}", min_window_s = 30 }}'
        self.config.write_text(f'{hearing}\nthinker.enabled = false\ncompute.device = "cpu"')

    def answer(self, path, _):
        self.asked.append(path)
        for ending, faults in self.faults.items():
            if path.endswith(ending) and faults and (fault := faults.pop(0)()):
                return fault
        if revision := re.fullmatch(r"/api/models/a/b/revision/([^/]+)", path):
            if unquote(revision[1]) not in ("main", "v1.0", "refs/pr/7", COMMIT):
                return 404, b"", ("x-error-code", "RevisionNotFound")
            return 200, json.dumps({"sha": COMMIT}).encode()
        name = path.removeprefix(f"/a/b/resolve/{COMMIT}/")
        return (200, self.files[name], ("etag", self.etag(name))) if name in self.files else (404, b"")

    def run(self, *command, **settings):
        return run(*command, "--config", self.config, **self.settings | settings)

    def pull(self, **settings):
        result = self.run("pull", **settings)
        assert result.returncode == 0, result.stderr
        assert all((self.snapshot / name).read_bytes() == contents for name, contents in self.files.items())
        return result

    def serve(self, **settings):
        with serving(self.config, env=os.environ | self.settings | settings):
            pass


@pytest.fixture
def mirror(tmp_path, whisper):
    """Its weights are a few bytes, which `pull` accepts. A test that serves puts the real ones in."""
    header = b'{"x":{"dtype":"U8","shape":[4096],"data_offsets":[0,4096]}}'
    mirror = Mirror(tmp_path, whisper | {"model.safetensors": len(header).to_bytes(8, "little") + header + b"w" * 4096})
    with http_server(mirror.answer) as url:
        mirror.settings["HF_ENDPOINT"] = url
        yield mirror


def test_a_bare_404_is_not_remembered(mirror):
    weights = mirror.files.pop("model.safetensors")
    assert_one_line(mirror.run("pull"), "a/b has no file model.safetensors")
    mirror.files["model.safetensors"] = weights
    mirror.pull()


def test_a_busy_hub_is_asked_again_when_it_says(mirror):
    mirror.faults = {
        "/revision/main": [lambda: (429, b"", ("retry-after", "2"))],
        "/config.json": [lambda: (502, b"")] * 2,
    }
    start = time.monotonic()
    mirror.pull()
    assert time.monotonic() - start > 2.75 and not any(mirror.faults.values())


@pytest.mark.parametrize(("variable", "before"), [("HF_HUB_ETAG_TIMEOUT", 0), ("HF_HUB_DOWNLOAD_TIMEOUT", 1)])
def test_a_stalled_request_is_given_up_when_its_variable_says(mirror, variable, before):
    mirror.faults = {"/tokenizer.json": [lambda: None] * before + [lambda: time.sleep(8)]}
    assert "timed out after 1 s" in mirror.pull(**{variable: "1"}, RUST_LOG="info").stderr


def test_a_401_blames_the_token_only_if_one_was_sent(mirror):
    mirror.faults = {"/revision/main": [lambda: (401, b"")] * 2}
    assert_one_line(mirror.run("pull", HF_TOKEN="hf_old"), "HF_TOKEN", "wrong or has expired")
    assert_one_line(mirror.run("pull"), "a/b is neither a folder nor on the hub", "if it is private")


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", COMMIT])
def test_a_revision_is_cached_as_the_standard_client_caches_it(mirror, revision):
    mirror.name(f"a/b@{revision}")
    assert mirror.pull().stdout == mirror.pull(HF_HUB_OFFLINE="1").stdout == f"a/b@{revision} is ready\n"
    found = try_to_load_from_cache("a/b", "config.json", mirror.folder / "hub", revision)
    assert found == str(mirror.snapshot / "config.json")
    mirror.name("a/b@typo")
    assert_one_line(mirror.run("pull"), "a/b@typo", "no such branch, tag or commit")


def test_voices_come_from_a_revision_and_speak_with_the_hub_gone(mirror):
    names = [VOICE, f"{VOICE}.json"]
    mirror.files = {name: Path(hf_hub_download("rhasspy/piper-voices", name)).read_bytes() for name in names}
    mirror.config.write_text('talker = { model = "a/b@v1.0", voices = ["en_US-john-medium"] }')
    for settings in ({}, {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}):
        result = mirror.run("say", "Hello.", "-o", mirror.folder / "hello.wav", **settings)
        assert result.returncode == 0, result.stderr
    assert mirror.asked[0].endswith("/revision/v1.0") and (mirror.folder / "hello.wav").stat().st_size > 10_000


@pytest.mark.parametrize("etag", ['W/"5f3a-1c"', '"../../../x"', '"0cc175b9c0f1b6a831c399e269772661-3"'])
def test_an_etag_need_not_be_a_hash(mirror, etag):
    mirror.etag = lambda _: etag
    mirror.pull()
    blobs = {path.name for path in mirror.folder.glob("hub/*/blobs/*")}
    assert blobs == {hashlib.sha256(contents).hexdigest() for contents in mirror.files.values()}


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_pull_mends_a_damaged_file_and_names_it_offline(mirror, name):
    mirror.pull()
    path, whole = mirror.snapshot / name, mirror.files[name]
    for damaged in (whole[:-100], b"", bytes(len(whole)), whole[:-1] + b"\0"):
        before = path.stat()
        path.write_bytes(damaged)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert_one_line(mirror.run("pull", HF_HUB_OFFLINE="1"), f"{name} is damaged", "HF_HUB_OFFLINE")
        mirror.pull()


def test_serve_mends_zeroed_weights_and_a_kill_while_packing_leaves_nothing(mirror, whisper):
    mirror.files = whisper
    mirror.pull()
    weights, packed = mirror.snapshot / "model.safetensors", mirror.folder / "antiphon/packed"
    left, not_ours = packed / "0123456789abcdef/avx2-2/layer.1f.partial", packed / "films/new/holiday.partial"
    for file in (left, not_ours):
        file.parent.mkdir(parents=True)
        file.touch()
    command = [BINARY, "serve", "--port", "0", "--config", mirror.config]
    with subprocess.Popen(command, env=os.environ | mirror.settings) as process:
        while process.poll() is None and len(list(packed.glob("*/*/*"))) < 4:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -9 and list(packed.rglob("*.partial")) == [not_ours]

    # The header stays whole, so the file would load.
    with weights.open("r+b") as file:
        file.seek(50_000_000)
        file.write(bytes(1_000_000))
    assert_one_line(mirror.run("serve", "--port", "0", HF_HUB_OFFLINE="1"), "model.safetensors is damaged")
    mirror.serve()
    assert weights.read_bytes() == whisper["model.safetensors"]
    mirror.asked.clear()
    mirror.serve()
    assert not mirror.asked
