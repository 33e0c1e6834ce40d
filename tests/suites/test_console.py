"""The console, in headless Chromium with a recording as its microphone."""

import contextlib
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
import soundfile
from caller import BINARY, PATIENCE, RATE, ROOT, STORY, Caller, of_type, silence, speech
from pictures import CAT, grey
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from test_openai import trimmed

PHONE = {"width": 390, "height": 664}
TRANSPORTS = ["WebSocket", "WebRTC"]
PICTURE_TOKENS = 64

# Notes when each event is sent or received, and when the last loud packet of the microphone's left.
WIRETAP = """
window.events = [];
window.connections = [];
const note = (text) => {
    const { audio, video_frames, delta, ...event } = JSON.parse(text);
    const samples = new Int16Array(Uint8Array.from(atob(audio ?? ""), (letter) => letter.charCodeAt(0)).buffer);
    if (samples.some((sample) => sample > 1500)) window.lastLoud = performance.now();
    if (!audio) events.push({ ...event, frame: video_frames?.[0].length, at: performance.now() });
};
const tap = (connection) => {
    const send = connection.send.bind(connection);
    connection.send = (text) => (send(text), note(text));
    connection.addEventListener("message", ({ data }) => note(data));
    connections.push(connection);
    return connection;
};
window.WebSocket = new Proxy(WebSocket, { construct: (Real, given) => tap(new Real(...given)) });
const { createDataChannel } = RTCPeerConnection.prototype;
RTCPeerConnection.prototype.createDataChannel = function (label) { return tap(createDataChannel.call(this, label)); };
"""


@contextlib.contextmanager
def console(server, microphone, *more_flags, expected_faults="status of 401"):
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-background-networking"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[*flags, *more_flags, f"--use-file-for-fake-audio-capture={microphone}"],
        )
        context = browser.new_context(viewport={"width": 1200, "height": 760})
        faults = []
        context.on("weberror", lambda fault: faults.append(str(fault.error)))
        context.on("console", lambda message: message.type == "error" and faults.append(message.text))
        context.add_init_script(WIRETAP)
        page = context.new_page()
        page.goto(f"http://{server.address}/")
        yield page
        assert not [fault for fault in faults if not re.search(expected_faults, fault)]


@pytest.fixture
def recording(tmp_path):
    def record(*sounds):
        path = tmp_path / "microphone.wav"
        soundfile.write(path, np.concatenate([*sounds, silence(90)]), RATE, subtype="PCM_16")
        return path

    return record


def eventually(page, find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline
        page.wait_for_timeout(50)
    return found


def events(page, ending=""):
    return of_type(page.evaluate("events"), ending)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def start_talking(page):
    button(page, "Start talking").click()
    expect(page.get_by_label("A written message")).to_be_enabled()


def hang_up(page):
    """Slowly enough that neither this press nor the next is half of a double click."""
    page.wait_for_timeout(500)
    button(page, "Hang up").click()
    expect(page.get_by_role("status")).to_have_text("Not connected")
    page.wait_for_timeout(500)


def write(page, text):
    page.get_by_label("A written message").fill(text)
    page.keyboard.press("Enter")


def next_response(page, cause):
    earlier = len(events(page, "response.done"))
    cause()
    return eventually(page, lambda: events(page, "response.done")[earlier:])[0]["response"]


def ask(page, text):
    return next_response(page, lambda: write(page, text))


def milliseconds(figure):
    return int(re.search(r"(\d+) ms", figure.inner_text())[1])


def overflow(page):
    """How far the page reaches past the right and the bottom of its window."""
    return page.evaluate(
        "(root = document.documentElement, [root.scrollWidth - innerWidth, root.scrollHeight - innerHeight])"
    )


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_conversation_with_a_barge_in(start_server, recording, transport):
    server = start_server("[session]\nmax_reply_tokens = 60")
    with console(server, recording(silence(6), speech("france"))) as page:
        expect(page.locator("#voice option")).to_have_count(3)
        page.get_by_label("Connect by").select_option(transport)
        page.get_by_label("A turn ends").select_option("after 500 ms of silence")
        page.get_by_label("Instructions").fill("You are a helpful voice assistant.")
        start_talking(page)
        assert page.evaluate("connections.map((own) => own instanceof RTCDataChannel)") == [transport == "WebRTC"]
        write(page, STORY)
        expect(page.get_by_role("status")).to_have_text("Speaking")

        replies = page.locator("li.assistant")
        expect(page.locator("li.user").nth(1)).to_have_text(re.compile("^What is the capital of France.$"))
        expect(replies.nth(0).locator(".badge")).to_have_text("cut off")
        expect(replies.nth(0).locator("del")).not_to_be_empty()
        expect(replies.nth(1)).to_contain_text("Paris")
        # It is shown only once the page's own speaker has sounded.
        expect(replies.nth(1).locator(".latency span")).to_have_count(4)
        shown = milliseconds(replies.nth(1).locator(".latency b"))
        assert shown > events(page, "response.done")[-1]["antiphon_latency_ms"]["first_audio"] + 450
        page.screenshot(path=ROOT / f"target/console-{transport}.png")

        write(page, "<b>Hello</b>")
        expect(page.locator("li.user").nth(2)).to_have_text("<b>Hello</b>")
        hang_up(page)
        expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()


def test_a_spoken_turn_has_captions_the_latest_instructions_and_its_whole_wait(server, recording):
    instructions = "You are a curt assistant."
    questions = [trimmed(speech(name)) for name in ["france", "japan", "spain"]]
    with console(server, recording(silence(2), *questions)) as page:
        page.get_by_label("A turn ends").select_option("after 500 ms of silence")
        page.get_by_label("Voice").select_option("en_US-john-medium")
        start_talking(page)
        page.get_by_label("Instructions").fill(instructions)

        caption = "!events.some(({ type }) => type.endsWith('speech_stopped')) && turns.textContent"
        early_words = eventually(page, lambda: page.evaluate(caption))
        figure = page.locator("li.assistant .latency b")
        expect(figure).to_be_visible()
        whole = page.locator("li.user").inner_text()
        assert whole.startswith(early_words) and len(whole) > len(early_words)

        waited = events(page, "output_audio.delta")[0]["at"] - page.evaluate("lastLoud")
        assert waited > 500 and -150 < milliseconds(figure) - waited < 300

        expect(page.get_by_label("Instructions")).to_be_focused()
        updated = events(page, "session.updated")[-1]
        assert updated["session"]["instructions"] == instructions
        assert updated["at"] < events(page, "response.created")[0]["at"]
        page.reload()
        expect(page.get_by_label("Instructions")).to_have_value(instructions)
        expect(page.get_by_label("Voice")).to_have_value("en_US-john-medium")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_model_sees_what_is_shown_and_only_while_it_is(server, recording, tmp_path, transport):
    camera = tmp_path / "camera.y4m"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", CAT, "-vf", "scale=448:300", "-pix_fmt", "yuv420p", camera], check=True
    )
    with console(server, recording(), f"--use-file-for-fake-video-capture={camera}") as page:

        def frames():
            return [event["frame"] for event in events(page, "input_audio_buffer.append")]

        page.get_by_label("Connect by").select_option(transport)
        page.get_by_label("Instructions").fill("Be brief.")
        start_talking(page)
        button(page, "Camera").click()
        (from_camera, *_) = eventually(page, frames)
        button(page, "Camera").click()
        assert ask(page, "What animal is this?")["usage"]["input_tokens"] < PICTURE_TOKENS
        hang_up(page)

        start_talking(page)
        page.get_by_label("A written message").fill("What animal is this?")
        # In one task, so that the question is there before the camera has opened.
        seen = next_response(page, lambda: page.evaluate("camera.click(), writing.requestSubmit()"))
        assert seen["usage"]["input_tokens"] > PICTURE_TOKENS
        expect(page.locator("li.assistant")).to_contain_text("cat", ignore_case=True)

        assert ask(page, "word " * 5000)["status"] == "failed"
        expect(page.locator("li .failure")).to_contain_text("do not fit")
        after = ask(page, "What animal is this?")
        assert after["status"] != "failed" and after["usage"]["input_tokens"] > PICTURE_TOKENS
        expect(page.locator("li.assistant").last).to_contain_text("cat", ignore_case=True)
        page.screenshot(path=ROOT / "target/camera.png")
        write(page, "word " * 60_000)
        expect(page.get_by_role("alert")).to_have_text("That message is too long to send.")

        button(page, "Share screen").click()
        expect(button(page, "Share screen")).to_have_attribute("aria-pressed", "true")
        eventually(page, lambda: frames()[-1] != from_camera)
        hang_up(page)
        expect(page.locator("#preview")).to_be_hidden()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_with_no_microphone_a_caller_can_write_and_listen(server, recording, transport):
    with console(server, recording()) as page:
        # As on a page that is neither HTTPS nor localhost.
        page.evaluate("delete Navigator.prototype.mediaDevices")
        page.get_by_label("Connect by").select_option(transport)
        start_talking(page)
        expect(page.get_by_role("alert")).to_contain_text("There is no microphone, but you can write.")
        write(page, "What is the capital of France?")
        expect(page.locator("li.assistant")).to_contain_text(re.compile("Paris.*ms to first sound", re.DOTALL))


def test_on_a_phone_one_call_takes_a_picture_and_its_conversation_follows(server, recording, tmp_path):
    noise = tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (768, 768, 3), np.uint8)).save(noise)
    with console(server, recording()) as page:

        def attach(path):
            with page.expect_file_chooser() as chooser:
                button(page, "Attach a picture").click()
            chooser.value.set_files(path)

        page.set_viewport_size(PHONE)
        button(page, "Settings").click()
        page.get_by_label("Instructions").fill("Be brief.")
        page.screenshot(path=ROOT / "target/phone-settings.png")
        button(page, "Settings").click()
        button(page, "Start talking").dblclick(delay=60)
        attach(ROOT / "README.md")
        expect(page.get_by_role("alert")).to_have_text("That file is not a picture that this browser can read.")
        attach(CAT)
        expect(page.get_by_role("img", name="Your picture")).to_be_visible()
        ask(page, "What animal is this?")
        expect(page.locator("li.assistant")).to_contain_text("cat", ignore_case=True)
        assert page.evaluate("connections.map((own) => own.readyState)") == [1]

        ask(page, STORY)
        expect(page.locator("li").last.locator(".latency")).to_be_in_viewport(ratio=0.99)
        for control in [button(page, "Hang up"), button(page, "Camera"), button(page, "Send")]:
            expect(control).to_be_in_viewport(ratio=0.99)
        assert overflow(page) == [0, 0] and page.evaluate("turns.scrollTop") > 0
        page.screenshot(path=ROOT / "target/phone.png")

        page.evaluate("""connections[0].addEventListener("message", function scrollUp({ data }) {
            if (!data.includes("response.output_item.added")) return;
            turns.scrollTop = 0;
            this.removeEventListener("message", scrollUp);
        })""")
        ask(page, "What is the capital of France?")
        expect(page.locator("li").last.locator(".latency")).to_be_attached()
        assert page.evaluate("turns.scrollTop") == 0
        button(page, "Go to the latest").click()
        expect(page.locator("li").last).to_be_in_viewport(ratio=0.99)

        # Noise is the worst case for a JPEG, and still has to fit in a message of a data channel.
        attach(noise)
        expect(page.get_by_role("img", name="Your picture")).to_have_count(2)
        assert len(events(page, "item.create")[-1]["item"]["content"][0]["image_url"]) <= 200_000


def test_both_pages_take_the_key_and_the_operators_names_the_bottleneck_during_a_call(start_server, recording):
    key = "a-key-for-the-console"
    server = start_server(f'[server]\napi_keys = ["{key}"]')
    with console(server, recording()) as page:
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        page.get_by_label("API key").fill("wrong")
        button(page, "Start talking").click()
        expect(page.get_by_role("alert")).to_have_text("That key was refused.")
        expect(page.get_by_label("API key")).to_have_value("wrong")
        page.wait_for_timeout(500)
        page.get_by_label("API key").fill(key)
        start_talking(page)
        expect(page.locator("#model")).to_contain_text("SmolVLM2")
        expect(page.get_by_role("alert")).to_be_hidden()

        with page.expect_popup() as opened:
            page.get_by_role("link", name="Watch the server").click()
        operator = opened.value
        expect(operator.get_by_role("status")).to_have_text("No stage is a bottleneck")
        expect(operator.locator("#figures div").first).to_have_text("Sessions1")
        write(page, "What is the capital of France?")
        expect(page.locator("li.assistant")).to_contain_text("Paris")

        operator.evaluate("sessionStorage.clear()")
        operator.get_by_label("API key").fill("wrong")
        operator.keyboard.press("Enter")
        expect(operator.get_by_role("status")).to_have_text("That key was refused")
        operator.get_by_label("API key").fill(key)
        operator.keyboard.press("Enter")
        expect(operator.locator("#figures div").first).to_have_text("Sessions1")

        caller = Caller(server, headers={"Authorization": f"Bearer {key}"}, max_queue=None)
        with caller.socket:
            for shade in range(8):
                image = {"type": "input_image", "image_url": f"data:image/png;base64,{grey(30 * shade)}"}
                caller.write("", item={"content": [image]})
            caller.send("response.create")
            expect(operator.get_by_role("status")).to_have_text("The bottleneck is sight")
            expect(operator.locator("tr.bottleneck th")).to_have_text("sight")
            operator.screenshot(path=ROOT / "target/operator.png")
            operator.set_viewport_size(PHONE)
            assert overflow(operator)[0] == 0
            operator.screenshot(path=ROOT / "target/phone-operator.png", full_page=True)


def test_both_pages_say_that_the_server_has_gone_and_start_afresh(start_server, recording, tmp_path, request):
    server = start_server("", dies=True)
    with console(server, recording(), expected_faults="net::ERR_|status of 503") as page:
        page.get_by_label("Voice").select_option("en_US-john-medium")
        start_talking(page)
        operator = page.context.new_page()
        operator.goto(f"{server.http}/operator")
        expect(operator.get_by_role("table")).to_be_visible()
        # A poll that failed first would hide why the call ended.
        described = page.request.get(f"{server.http}/v1/models").text()
        page.route("**/v1/models", lambda route: route.fulfill(body=described))

        server.process.terminate()
        expect(page.get_by_role("alert")).to_have_text("The server was stopped, so the call has ended.")
        page.unroute("**/v1/models")
        expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
        expect(page.get_by_role("status")).to_have_text("Not connected")
        expect(operator.get_by_role("status")).to_have_text("The server does not answer")
        expect(operator.locator("dd, td")).to_have_count(0)

        server.process.wait(PATIENCE)
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace(', "en_US-john-medium"', ""))
        again = subprocess.Popen([BINARY, "serve", "--port", server.address.split(":")[1], "--config", config])
        request.addfinalizer(lambda: (again.kill(), again.wait()))
        expect(page.locator("#voice option")).to_have_text(["to suit your language", "en_US-ljspeech-medium"])
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(operator.get_by_role("table")).to_be_visible()
        start_talking(page)
        write(page, "What is the capital of France?")
        expect(page.locator("li.assistant")).to_contain_text("Paris")
        assert not events(page, "error")
