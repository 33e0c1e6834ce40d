"""Work that is done early, admission, packed weights and the load driver. No test here is timed."""

import json
import os
import subprocess
import time
from html.parser import HTMLParser

import numpy as np
import pytest
from caller import BINARY, SPEECH, audio_of, of_type, say, silence, speech, text_of, transcribe, turn, unpcm, words
from pictures import CAT
from watching import metrics, wait_until_idle
from websockets.exceptions import ConnectionClosed


def load(server, output, *flags):
    command = [BINARY, "bench", "load", SPEECH / "france.flac", "--url", f"{server.url}?key=secret", "-o", output]
    result = subprocess.run([*command, *map(str, flags)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result, json.loads(output.with_suffix(".json").read_text()), output.with_suffix(".html").read_text()


def test_speculation_changes_nothing_that_a_client_sees(server, start_server, call):
    def conversation(server):
        detection = {"type": "server_vad", "silence_duration_ms": 4000}
        caller = call(server, session={"audio": {"input": {"transcription": {}, "turn_detection": detection}}})
        chunks = metrics(server)["batch_size_count code2wav"]
        # Each pause is long enough to start on a reply and too short to end the turn, and the server is given time.
        for name in ["france", "italy"]:
            caller.append(np.append(speech(name), silence(0.25)))
            time.sleep(2)
            assert not of_type(caller.sync(), ("created", "delta"))
        has_speculated = metrics(server)["batch_size_count code2wav"] > chunks
        caller.append(silence(4))
        events = caller.until("response.done")
        return has_speculated, [event["type"] for event in events], text_of(events), audio_of(events)

    wait_until_idle(server)
    early, plain = conversation(server), conversation(start_server("[session]\nspeculate = false"))
    assert early[0] and not plain[0] and early[1:] == plain[1:]


def test_a_reply_starts_with_its_first_sound(call):
    audio = unpcm(audio_of(call().ask("What is the capital of France?")))
    assert np.abs(audio[:300]).max() > 0.002


def test_a_long_turn_that_is_heard_in_pieces_keeps_all_its_words(server):
    names = ["france", "italy", "japan", "spain"] * 2
    heard = words(transcribe(server, np.concatenate([np.append(speech(name), silence(0.6)) for name in names])))
    assert [word for word in heard if word in names] == names


def test_instructions_and_history_are_read_ahead_and_a_long_history_is_cut(start_server, call):
    caller = call(start_server("[session]\nspoken_history_tokens = 60"), session={"instructions": "Be kind. " * 30})
    usages = []
    for _ in range(7):
        time.sleep(1.5)
        response = caller.ask("What is the capital of Italy?", max_output_tokens=8)[-1]["response"]
        caller.send(
            "conversation.item.truncate", item_id=response["output"][0]["id"], content_index=0, audio_end_ms=9999
        )
        usages.append((response["usage"]["input_tokens"], response["usage"]["input_token_details"]["cached_tokens"]))
    totals = [total for total, _ in usages]
    assert all(total - cached < 25 for total, cached in usages) and totals != sorted(totals), usages


def test_a_newcomer_is_refused_while_others_talk_and_those_go_on(start_server, call):
    server = start_server("[server]\nmax_talking = 1")
    talker, listener = call(server, session={}), call(server, session={})
    assert "Paris" in text_of(talker.ask("What is the capital of France?"))

    late = call(server)
    assert late.receive()["error"]["code"] == "resource_exhausted"
    with pytest.raises(ConnectionClosed):
        late.receive()
    listener.append(turn("italy"))
    error = listener.next("error")["error"]
    assert (error["code"], error["retryable"]) == ("resource_exhausted", True)
    assert "Tokyo" in text_of(talker.ask("What is the capital of Japan?"))

    talker.socket.close()
    time.sleep(0.5)
    listener.append(turn("italy"))
    assert "Rome" in text_of(listener.until("response.done"))


def test_packed_weights_are_kept_and_mended_and_give_the_same_reply(start_server, call, tmp_path):
    hub = os.environ.get("HF_HOME") or os.path.join(
        os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface"
    )

    def reply():
        server = start_server(
            "[sight]\nenabled = false", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": hub}
        )
        caller = call(server)
        caller.append(turn("spain"))
        events = caller.until("response.done")
        return text_of(events), audio_of(events), {file: file.stat() for file in tmp_path.glob("antiphon/packed/*/*/*")}

    *cold, files = reply()
    damaged = max(files, key=lambda file: files[file].st_size)
    whole = damaged.read_bytes()
    with damaged.open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"\xff" * 64)
    *warm, after = reply()
    assert warm == cold and "Madrid" in cold[0] and len(files) > 100
    assert [file for file in files if files[file].st_mtime_ns != after[file].st_mtime_ns] == [damaged]
    assert damaged.read_bytes() == whole


def test_bench_load_measures_barge_ins_beside_listeners_and_writes_a_page_that_stands_alone(server, tmp_path):
    flags = ["--callers", 2, "--listeners", 3, "--ramp", 1, "--seconds", 11, "--barge-ins", 100, "--goal-ms", 1]
    question = tmp_path / "story.wav"
    say("Explain how bees make honey.", question)
    result, report, page = load(server, tmp_path / "report.html", question, *flags)
    [run] = report["runs"]
    assert run["failed_turns"] == run["lost_listeners"] == 0 and {turn["caller"] for turn in run["turns"]} == {0, 1}
    assert run["first_sound_ms"]["median"] > 400 and run["stop_ms"]["median"] > 0 and not run["meets_goals"]
    assert "missed" in result.stdout and "10 s, 2 callers" in result.stderr

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page)
    assert tags.count("svg") == 3 and "circle" in tags and not {"script", "src", "href"} & set(tags)
    assert "secret" not in page + json.dumps(report)


def test_bench_load_searches_with_video_and_counts_refusals_as_failures(start_server, tmp_path):
    flags = ["--callers", 1, "--search", "--ramp", 0, "--seconds", 1, "--goal-ms", 19_000, "--stall-ms", 19_000]
    server = start_server("[server]\nmax_talking = 1")
    _, report, page = load(
        server, tmp_path / "report", *flags, "--max-tokens", 8, "--detection", "commit", "--video", CAT
    )
    held, missed = report["runs"]
    assert (report["callers_held"], held["failed_turns"], missed["callers"], missed["failed_turns"]) == (1, 0, 2, 1)
    assert missed["first_sound_ms"]["p90"] is None and "try again later" in page
