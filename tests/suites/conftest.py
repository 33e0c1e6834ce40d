"""Servers for the suites: the real binary, with real models."""

import contextlib
import json
import re
import subprocess
import tomllib

import pytest
from caller import BINARY, ROOT, Caller


class Server:
    def __init__(self, process):
        self.process = process
        ready = process.stdout.readline()
        assert ready.startswith("Antiphon is ready"), "the server did not start"
        self.url, self.address, self.http = re.search(r"(wss?://([^/]+)/v1/realtime).* (http\S+)/", ready).groups()


@contextlib.contextmanager
def serving(config, *flags, dies=False, **options):
    command = [BINARY, "serve", "--port", "0", "--config", config, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Server(process)
            assert dies or process.poll() is None, "the server died"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def server():
    with serving(ROOT / "configs/tiny.toml") as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    """Starts a server of its own, with these tables laid over the tiny profile.

    Unless they say otherwise it hears with Whisper, which starts sooner. The shared server has Parakeet.
    """

    def start(tables, *flags, **options):
        settings = {"hearing.model": "openai/whisper-base"}
        for text in ((ROOT / "configs/tiny.toml").read_text(), tables):
            for table, values in tomllib.loads(text).items():
                settings |= {f"{table}.{key}": value for key, value in values.items()}
        config = tmp_path / "config.toml"
        config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
        return stack.enter_context(serving(config, *flags, **options))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def call(request):
    """Opens a session, by default on the shared server."""

    def connect(server=None, **options):
        caller = Caller(server or request.getfixturevalue("server"), **options)
        stack.callback(caller.socket.close)
        return caller

    with contextlib.ExitStack() as stack:
        yield connect
