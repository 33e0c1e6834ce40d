"""What docs/deployment.md shows: the package, the image, models for offline use, and replicas behind HAProxy."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import time
import types
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from caller import BINARY, ROOT, STORY, of_type, text_of, turn
from mocks import http_server
from test_cli import assert_one_line, free_port, run

SMALL = """
hearing = { model = "openai/whisper-tiny", min_window_s = 30 }
thinker.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
talker.voices = ["en_US-john-medium"]
"""
COMMIT = "c" * 40


def files_compiled():
    """The compiler's own list of what it read."""
    paths = re.split(r"(?<!\\) ", BINARY.with_suffix(".d").read_text().strip().split(": ", 1)[1])
    read = {Path(os.path.normpath(ROOT / path.replace("\\ ", " "))) for path in paths}
    assert ROOT / "kernels/built/sm_80.cubin.zst" in read
    return read


def test_the_package_holds_every_file_that_the_binary_embeds_and_no_fixture():
    command = "cargo package --list --locked --offline --allow-dirty".split()
    listed = {ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()}
    assert not files_compiled() - listed
    assert not [path for path in listed if path.relative_to(ROOT).parts[0] in ("tests", "fuzz", "benches")]
    assert sum(path.stat().st_size for path in listed if path.exists()) < 10e6


def test_the_image_is_built_from_every_file_that_the_compiler_reads():
    def copied(text):
        return [ROOT / name for names in re.findall(r"^COPY (?!--from)(.+) \S+$", text, re.M) for name in names.split()]

    def outside(paths, folders):
        return [path for path in paths if not any(map(path.is_relative_to, folders))]

    dockerfile = (ROOT / "Dockerfile").read_text()
    build = re.search(r"AS build$(.*?)^FROM", dockerfile, re.M | re.S)[1]
    assert not outside(files_compiled() | {ROOT / "Cargo.toml", ROOT / "Cargo.lock"}, copied(build))
    context = [ROOT / name for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)]
    assert not outside(copied(dockerfile), context) and all(path.exists() for path in copied(dockerfile))


@pytest.fixture
def hub(tmp_path):
    """An empty cache, and a hub that serves the small models from the usual one."""
    (tmp_path / "small.toml").write_text(SMALL)
    assert run("pull", "--config", tmp_path / "small.toml").returncode == 0
    home = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"))
    cache, asked = Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser(), []

    def answer(path, _):
        asked.append(path)
        name, file = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/\w+/\w+/?(.*)", path).groups()
        folder = cache / f"models--{name.replace('/', '--')}"
        if not folder.exists():
            return 404, b""
        if not file:
            return 200, json.dumps({"sha": COMMIT}).encode()
        file = folder / "snapshots" / (folder / "refs/main").read_text().strip() / file
        if not file.exists():
            return 404, b"", ("x-error-code", "EntryNotFound")
        return 200, file.read_bytes(), ("etag", file.resolve().name)

    with http_server(answer) as url:
        settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "-"}
        yield types.SimpleNamespace(settings=settings, asked=asked, cache=tmp_path / "hub")


def test_what_pull_fetches_serves_a_turn_offline(hub, start_server, call, tmp_path):
    small = tmp_path / "small.toml"
    offline = hub.settings | {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path / "packed")}
    assert_one_line(run("pull", "--config", small, **offline), "hearing.model", "not in the cache")
    pulled = run("pull", "--config", small, **offline | hub.settings)
    assert pulled.returncode == 0 and pulled.stdout.count("is ready") == 3, pulled.stderr
    assert not (tmp_path / "packed").exists(), "weights were loaded"

    hub.asked.clear()
    assert run("pull", "--config", small, **hub.settings).stdout == pulled.stdout
    caller = call(start_server(SMALL, env=os.environ | offline))
    caller.append(turn("france"))
    events = caller.until("response.done")
    assert "Paris" in text_of(events) and of_type(events, "audio.delta") and not hub.asked


def test_pull_fetches_only_what_is_used_and_names_what_is_wrong_before_any_weights(hub, tmp_path):
    def pull(settings):
        (tmp_path / "config.toml").write_text(settings)
        return run("pull", "--config", tmp_path / "config.toml", RUST_LOG="warn", **hub.settings)

    assert_one_line(pull(SMALL.replace("HuggingFaceTB", "nobody")), "thinker.model", "nobody")
    assert_one_line(pull(SMALL.replace("-medium", "-medium#ann")), 'no speaker "ann"')
    assert not [path for path in hub.asked if path.endswith((".safetensors", ".onnx"))]
    assert pull(SMALL + "thinker.enabled = false").stdout == "openai/whisper-tiny is ready\n"
    assert [path.name for path in hub.cache.glob("*/snapshots/*/*.safetensors")] == ["model.safetensors"]


def status(address, path):
    try:
        return urllib.request.urlopen(f"http://{address}{path}", timeout=60).status
    except urllib.error.URLError as error:
        return getattr(error, "code", None)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def proxy(start_server, tmp_path):
    """The shipped config, with other ports. A session's instructions tell which replica it is on."""
    settings = "[sight]\nenabled = false\n[server]\ndrain_s = 60\n[session]\ninstructions = '{}'"
    replicas = {name: start_server(settings.format(name), dies=True) for name in ("Be brief.", "Be kind.")}
    address, config = f"127.0.0.1:{free_port()}", (ROOT / "configs/haproxy.cfg").read_text()
    addresses = dict(zip("012", [address, *(replica.address for replica in replicas.values())], strict=True))
    (tmp_path / "haproxy.cfg").write_text(re.sub(r"127\.0\.0\.1:800(\d)", lambda port: addresses[port[1]], config))
    with subprocess.Popen(["haproxy", "-db", "-f", tmp_path / "haproxy.cfg"]) as process:
        try:
            wait_for(lambda: status(address, "/health/ready") == 200)
            yield types.SimpleNamespace(address=address, url=f"ws://{address}/v1/realtime", replicas=replicas)
        finally:
            process.kill()


def test_haproxy_returns_a_resume_to_its_replica_and_keeps_callers_from_a_draining_or_dead_one(proxy, call):
    from vllm_omni.clients.duplex import DuplexClient

    def enter(query, source="127.0.0.1"):
        sock = socket.create_connection(proxy.address.split(":"), source_address=(source, 0))
        return call(proxy, dialect="duplex" if query else "ga", query=query, sock=sock)

    def replica_of(caller):
        return caller.next("session.created")["session"]["instructions"]

    # Two callers that go by their addresses, and two that share an address and go by name.
    ways = [("", "127.0.0.2"), ("", "127.0.0.3"), ("&caller=ann", "127.0.0.1"), ("&caller=bo", "127.0.0.1")]
    callers = [enter(f"duplex=1&model=m{name}", source) for name, source in ways]
    homes = [replica_of(caller) for caller in callers]
    assert homes[0] != homes[1] and homes[2] != homes[3]
    # Their old sockets stay open, and each comes back twice, so that balancing alone would send one astray.
    for (name, source), caller in zip(ways, callers, strict=True):
        latest = caller.events[0]
        for _ in range(2):
            again = enter(f"duplex=1&autostart=0{name}", source)
            again.send(
                "session.resume", session_id=caller.events[0]["session"]["id"], resume_token=latest["resume_token"]
            )
            latest = again.next("session.resumed")
            enter("").next("session.created")

    async def lose_the_socket():
        async with asyncio.timeout(60), DuplexClient(proxy.url, model="m") as client:
            for _ in range(2):
                resumed = asyncio.create_task(client.wait_for("connection.resumed", timeout_s=30))
                await asyncio.sleep(0)
                await client._ws.close()
                await resumed

    asyncio.run(lose_the_socket())
    assert {replica_of(enter("")) for _ in range(4)} == set(proxy.replicas)
    assert status(proxy.address, "/metrics") == 403

    # A reply keeps Ann's replica draining, while new callers, and she too, go to the other.
    draining, other = (proxy.replicas[home] for home in homes[2:])
    listener = enter("duplex=1&model=m&caller=ann")
    listener.write(STORY)
    listener.send("response.create", response={"instructions": "", "max_output_tokens": 60})
    listener.next("response.created")
    draining.process.send_signal(signal.SIGTERM)
    wait_for(lambda: status(draining.address, "/health/ready") == 503)
    newcomers = ["", "", "duplex=1&model=m&caller=ann", "duplex=1&model=m&caller=cy"]
    assert [replica_of(enter(query)) for query in newcomers] == [homes[3]] * 4
    assert listener.next("response.done")["response"]["status"] in ("completed", "incomplete")

    draining.process.kill()
    draining.process.wait()
    assert [replica_of(enter(query)) for query in newcomers] == [homes[3]] * 4
    other.process.kill()
    wait_for(lambda: status(proxy.address, "/health/ready") == 503)
