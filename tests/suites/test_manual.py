"""The manual: each guide is followed as it is written, and every link is checked.

A guide's `sh` blocks are run in order, in a folder that stands for the reader's checkout. A `text` block is what the
block before it has to print, where "…" stands for anything. Any other block fails the test.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import httpx
import pytest
import soundfile
import standin
from caller import BINARY, PATIENCE, RATE, ROOT, say, text_of, transcribe, words
from conftest import Server
from markdown_it import MarkdownIt
from pictures import CAT, COFFEE
from twilio_standin import PUBLIC, STREAM, TOKEN, Phone, signed, skip_to, wait_for
from websockets.exceptions import InvalidStatus

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The only blocks that are not run, since they would change the machine. test_install.py installs the program, and
# tests/requirements.txt has the SDK.
INSTALLS = ["cargo install --locked --path .\n", "pip install 'openai[realtime]'\n"]
LECTURE = "Welcome to the lecture. Today we will talk about the rivers of Europe."


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def shell(script, folder, environment=os.environ):
    """The arguments for a process that runs it, with the binary and the tests' Python first on its PATH."""
    path = os.pathsep.join([str(BINARY.parent), str(Path(sys.executable).parent), environment["PATH"]])
    command = ["bash", "-euo", "pipefail", "-c", script]
    return {"args": command, "cwd": folder, "env": {**environment, "PATH": path}, "text": True}


def run(script, folder, environment=os.environ):
    done = subprocess.run(**shell(script, folder, environment), stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, script + done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def serving(script, folder, environment=os.environ):
    script = script.replace("antiphon serve", "exec antiphon serve --port 0")
    with subprocess.Popen(**shell(script, folder, environment), stdout=subprocess.PIPE) as process:
        try:
            yield Server(process)
            assert process.poll() is None, "the server died"
        finally:
            process.kill()


def aimed_at(server, script):
    """The guides' servers are on port 8000, which is also each client's default."""
    script = re.sub(r"antiphon (talk|bench latency|bench load)", rf"\g<0> --url {server.url}", script)
    script = script.replace("examples/live_captions.py", f"examples/live_captions.py ws://{server.address}/v1")
    # The second is the reader's proxy, which would lead to the server.
    return script.replace("127.0.0.1:8000", server.address).replace(
        f"curl -fsS https://{PUBLIC}", f"curl -fsS {server.http}"
    )


def shows(printed, sample):
    """Whether it has the sample's words in order. Case and punctuation are the models' own to choose."""
    parts = (r"\W+".join(rf"\b{word}\b" for word in re.findall(r"\w+", part)) for part in sample.split("…"))
    return re.search(".+".join(parts), printed, re.IGNORECASE | re.DOTALL)


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    with serving("antiphon serve", tmp_path_factory.mktemp("manual")) as running:
        yield running


@pytest.fixture
def follow(request, tmp_path):
    """Follows the guide that the test is named for. Gives its server, and what each of its other blocks printed."""
    page = ROOT / "docs/guides" / f"{request.node.name.removeprefix('test_').replace('_', '-')}.md"
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def follow(replacements=None, environment=os.environ):
        server, printed, replacements = None, [], replacements or {}
        assert [old for old in replacements if old not in page.read_text()] == []
        for block in (token for token in parse(page) if token.type in ("fence", "code_block")):
            script = block.content
            for old, new in replacements.items():
                script = script.replace(old, new)
            if block.info == "text":
                assert shows(printed[-1], script), f"{page.name} shows:\n{script}\nbut this was printed:\n{printed[-1]}"
            elif block.info != "sh":
                pytest.fail(f"nothing runs this block of {page.name}:\n{script}")
            elif script == "antiphon serve\n":
                server = request.getfixturevalue("default_server")
            elif "antiphon serve" in script:
                server = stack.enter_context(serving(script, tmp_path, environment))
            elif script not in INSTALLS:
                printed.append(run(aimed_at(server, script) if server else script, tmp_path, environment))
        return server, printed

    with contextlib.ExitStack() as stack:
        yield follow


def heard_in(server, file):
    sound, rate = soundfile.read(file, dtype="int16")
    assert rate == RATE
    return words(transcribe(server, sound.tobytes()))


def test_first_conversation(follow, tmp_path):
    server, _ = follow({"antiphon say": f'antiphon say --config "{ROOT}/configs/tiny.toml"'})
    assert "paris" in heard_in(server, tmp_path / "reply.wav")
    assert "Start talking" in httpx.get(server.http, trust_env=False).text


def test_captions(follow, tmp_path):
    say(LECTURE, tmp_path / "lecture.wav")
    run("ffmpeg -f lavfi -i color=size=64x64 -i lecture.wav -shortest lecture.mp4", tmp_path)
    _, (_, captions) = follow()
    assert words(captions) == words(LECTURE)
    # It is a file that a player reads, and its second subtitle begins after the first sentence.
    cues = json.loads(run("ffprobe -show_packets -of json lecture.srt", tmp_path))["packets"]
    assert len(cues) == 2 and 0.7 < float(cues[1]["pts_time"]) < 2


def test_video_assistant(follow, tmp_path):
    run(f'ffmpeg -i "{CAT}" photo.jpg', tmp_path)
    scenes = "[0]scale=320:240,setsar=1[a];[1]scale=320:240,setsar=1[b];[a][b]concat"
    run(f'ffmpeg -loop 1 -t 2 -i "{COFFEE}" -loop 1 -t 2 -i "{CAT}" -filter_complex "{scenes}" clip.mp4', tmp_path)
    _, (*_, watched) = follow()
    assert soundfile.info(tmp_path / "answer.wav").duration > 0.3
    [seconds] = re.findall(r"([\d.]+) s:", watched)
    assert float(seconds) >= 2, "it spoke before the cat came"


def test_telephone_agent(follow, default_server, call, tmp_path):
    repeatable = {"[hearing]": "[talker]\nnoise = 0\n[hearing]"}
    server, _ = follow({"voice.example.com": PUBLIC, "YOUR_AUTH_TOKEN": TOKEN} | repeatable)
    [path] = re.findall(r"`https://voice.example.com(/\S+)`", (ROOT / "docs/guides/telephone-agent.md").read_text())
    form = {"CallSid": "CA" + "1" * 32}
    twiml = httpx.post(server.http + path, data=form, headers=signed(f"https://{PUBLIC}{path}", form), trust_env=False)
    assert ElementTree.fromstring(twiml.content).find("Connect/Stream").get("url") == f"wss://{PUBLIC}{STREAM}"
    assert httpx.get(f"{server.http}/v1/models", trust_env=False, timeout=PATIENCE).status_code == 401

    def join():
        key = (tmp_path / "api-key").read_text().strip()
        with contextlib.suppress(InvalidStatus):
            return call(server, query=f"call_id={phone.call_sid}", headers={"Authorization": f"Bearer {key}"})

    with Phone(server, sticks_at_ms=0) as phone:
        sideband = wait_for(join)
        phone.resume()
        skip_to(sideband, "output_audio_buffer.stopped")
        phone.say("france")
        assert "Paris" in text_of(sideband.until("output_audio_buffer.stopped"))
    assert {"bicycle", "shop", "help", "paris"} <= set(words(transcribe(default_server, phone.heard(RATE))))


def test_serving_on_a_gpu(follow, tmp_path):
    # Emulation is too slow for the models of gpu.toml, or for a voice.
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "small.toml").write_text("""
        compute.device = "cuda"
        session = {instructions = "Be brief.", max_reply_tokens = 8}
        hearing = {model = "openai/whisper-tiny.en", min_window_s = 1}
        thinker = {model = "HuggingFaceTB/SmolLM2-135M-Instruct", cache_tokens = 4096}
        talker.enabled = false
    """)
    smaller = {"serve --config configs/gpu.toml --host 0.0.0.0": "serve --config small.toml --host 0.0.0.0 2>log"}
    _, (checked, settings, _) = follow(smaller, standin.driver())
    assert "Checking cuda:0" in checked and "computing on cuda:0" in (tmp_path / "log").read_text()
    assert "Qwen3-4B" in tomllib.loads(settings)["thinker"]["model"]


def test_sizing_a_machine(follow, tmp_path):
    shorter = {
        "bench latency": "bench latency --turns 1",
        "--callers 4": "--callers 1 --max-callers 1 --ramp 0 --seconds 2 --max-tokens 6",
        "bench thinker": "bench thinker --rounds 1 --prompt 8 --reply 4",
        "SmolLM2-1.7B": "SmolLM2-135M",
    }
    _, (_, _, memory, speed) = follow(shorter)
    [only_run] = json.loads((tmp_path / "load.json").read_text())["runs"]
    assert only_run["callers"] == 1 and only_run["turns"] and not only_run["failed_turns"]
    assert "<svg" in (tmp_path / "load.html").read_text()
    assert float(memory.split()[1]) > 5e8
    assert shows(speed, "prefill … tokens/s … decode … tokens/s") and "random weights" in speed


def links(page):
    """Each link or picture within the repository, as a path and an anchor."""
    for token in (child for block in parse(page) for child in block.children or []):
        if token.type in ("link_open", "image"):
            url = urlsplit(token.attrs.get("href") or token.attrs["src"])
            if not url.scheme:
                yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    titles = (title for opening, title in zip(tokens, tokens[1:], strict=False) if opening.type == "heading_open")
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    broken = [
        f"{os.path.relpath(path, ROOT)}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken, broken


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_every_guide_has_a_test_and_a_link_in_the_readme(guide):
    assert f"test_{guide.stem.replace('-', '_')}" in globals()
    assert guide.resolve() in {path for path, _ in links(ROOT / "README.md")}
