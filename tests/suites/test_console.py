"""The console, in headless Chromium with a recording as its microphone."""

import contextlib
import re
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
from caller import RATE, ROOT, STORY, Caller, silence, speech
from pictures import CAT, grey
from playwright.sync_api import expect, sync_playwright


@contextlib.contextmanager
def console(server, microphone, *more_flags):
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-background-networking"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[*flags, *more_flags, f"--use-file-for-fake-audio-capture={microphone}"],
        )
        page = browser.new_page(viewport={"width": 1200, "height": 760})
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(f"http://{server.address}/")
        yield page
        assert not [fault for fault in faults if "status of 401" not in str(fault)]


def test_a_conversation_with_a_barge_in(start_server, tmp_path):
    server = start_server("[session]\nmax_reply_tokens = 60")
    microphone = tmp_path / "microphone.wav"
    soundfile.write(microphone, np.concatenate([silence(6), speech("france"), silence(60)]), RATE, subtype="PCM_16")
    with console(server, microphone) as page:
        expect(page.locator("#voice option")).to_have_count(3)
        page.get_by_label("Your words appear").select_option("while you speak")
        page.get_by_label("Instructions").fill("You are a helpful voice assistant.")
        page.get_by_role("button", name="Start talking").click()
        expect(page.get_by_role("status")).to_have_text("Listening")
        page.get_by_label("A written message").fill(STORY)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Speaking")

        replies = page.locator("li.assistant")
        expect(page.locator("li.user").nth(1)).to_have_text(re.compile("^What is the capital of France.$"))
        expect(replies.nth(0).locator(".badge")).to_have_text("cut off")
        expect(replies.nth(0).locator("del")).not_to_be_empty()
        expect(replies.nth(1)).to_contain_text("Paris")
        expect(replies.nth(1).locator(".latency span")).to_have_count(3)
        page.screenshot(path=ROOT / "target/console.png")

        page.get_by_label("A written message").fill("<b>Hello</b>")
        page.keyboard.press("Enter")
        expect(page.locator("li.user").nth(2)).to_have_text("<b>Hello</b>")
        page.get_by_role("button", name="Hang up").click()
        expect(page.get_by_role("status")).to_have_text("Not connected")


def test_the_camera_and_the_screen_are_shown_to_the_model(server, tmp_path):
    camera = tmp_path / "camera.y4m"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", CAT, "-vf", "scale=448:300", "-pix_fmt", "yuv420p", camera], check=True
    )
    microphone = tmp_path / "microphone.wav"
    soundfile.write(microphone, silence(1), RATE, subtype="PCM_16")
    with console(server, microphone, f"--use-file-for-fake-video-capture={camera}") as page:
        frames = []
        page.on(
            "websocket",
            lambda socket: socket.on("framesent", lambda text: "video_frames" in text and frames.append(text)),
        )

        def wait_for_a_frame():
            frames.clear()
            for _ in range(300):
                page.wait_for_timeout(100)
                if frames:
                    return frames[0]
            pytest.fail("no frame was sent")

        page.get_by_role("button", name="Start talking").click()
        page.get_by_role("button", name="Camera").click()
        from_camera = wait_for_a_frame()
        page.get_by_label("A written message").fill("What animal is this?")
        page.keyboard.press("Enter")
        expect(page.locator("li.assistant")).to_contain_text("cat", ignore_case=True)
        page.screenshot(path=ROOT / "target/camera.png")

        page.get_by_role("button", name="Share screen").click()
        expect(page.get_by_role("button", name="Share screen")).to_have_attribute("aria-pressed", "true")
        assert wait_for_a_frame() != from_camera
        page.get_by_role("button", name="Hang up").click()
        expect(page.locator("#preview")).to_be_hidden()


def test_both_pages_ask_for_the_key_and_the_operators_names_the_bottleneck(start_server, tmp_path):
    key, microphone = "a-key-for-the-console", tmp_path / "microphone.wav"
    server = start_server(f'[server]\napi_keys = ["{key}"]')
    soundfile.write(microphone, silence(1), RATE, subtype="PCM_16")
    with console(server, microphone) as page:
        for attempt in ["wrong", key]:
            page.get_by_label("API key").fill(attempt)
            page.keyboard.press("Enter")
            expect(page.locator("#key")).to_have_attribute("placeholder", "That key was refused")
        page.get_by_role("button", name="Start talking").click()
        expect(page.get_by_role("status")).to_have_text("Listening")
        page.get_by_label("A written message").fill("What is the capital of France?")
        page.keyboard.press("Enter")
        expect(page.locator("li.assistant")).to_contain_text("Paris")

        page.get_by_role("link", name="Watch the server").click()
        expect(page.get_by_role("status")).to_have_text("No stage is a bottleneck")
        caller = Caller(server, headers={"Authorization": f"Bearer {key}"}, max_queue=None)
        with caller.socket:
            for shade in range(8):
                image = {"type": "input_image", "image_url": f"data:image/png;base64,{grey(30 * shade)}"}
                caller.write("", item={"content": [image]})
            caller.send("response.create")
            expect(page.get_by_role("status")).to_have_text("The bottleneck is sight")
            expect(page.locator("tr.bottleneck th")).to_have_text("sight")
            page.screenshot(path=ROOT / "target/operator.png")
