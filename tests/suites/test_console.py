"""The console, in headless Chromium with a recording as its microphone."""

import shutil

import numpy as np
import soundfile
from caller import RATE, ROOT, STORY, silence, speech
from playwright.sync_api import expect, sync_playwright


def test_a_conversation_with_a_barge_in(start_server, tmp_path):
    server = start_server("[session]\nmax_reply_tokens = 60")
    microphone = tmp_path / "microphone.wav"
    soundfile.write(microphone, np.concatenate([silence(6), speech("france"), silence(60)]), RATE, subtype="PCM_16")
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-background-networking"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[*flags, f"--use-file-for-fake-audio-capture={microphone}"]
        )
        page = browser.new_page(viewport={"width": 1200, "height": 760})
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(f"http://{server.address}/")
        expect(page.locator("#voice option")).to_have_count(2)
        page.get_by_label("Instructions").fill("You are a helpful voice assistant.")
        page.get_by_role("button", name="Start talking").click()
        expect(page.get_by_role("status")).to_have_text("Listening")
        page.get_by_label("A written message").fill(STORY)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Speaking")

        replies = page.locator("li.assistant")
        expect(page.locator("li.user").nth(1)).to_contain_text("capital of France")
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
        assert not faults
