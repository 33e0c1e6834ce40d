"""`antiphon eval`. Scripts stand in for others' servers and for the judge; `benches/run eval` has a real one."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from caller import BINARY, of_type, say
from mocks import COMMITTED, LISTEN, completion, duplex_server, http_server, response
from pictures import CAT
from PIL import Image

NOWHERE = "ws://127.0.0.1:1/v1/realtime"


def antiphon(*arguments, fails=False, **environment):
    command, environment = [BINARY, *map(str, arguments)], os.environ | {"NO_PROXY": "127.0.0.1"} | environment
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert result.returncode == fails, result.stdout + result.stderr
    return result.stdout + result.stderr


def film(file, seconds, *sound, picture=CAT):
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-loop",
        1,
        "-r",
        2,
        "-i",
        picture,
        *sound,
        "-t",
        seconds,
        "-s",
        "320x240",
        file,
    ]
    subprocess.run(list(map(str, command)), check=True)


def read(file):
    return json.loads(file.read_text())


class Desk:
    """A manifest of one-second clips, and the folders for its results."""

    def __init__(self, folder):
        self.folder, self.dataset = folder, folder / "rows.jsonl"
        self.responses, self.scores = folder / "responses", folder / "scores"
        film(folder / "clip.mp4", 1)
        soundfile.write(folder / "question.wav", np.full(16_000, 0.25), 16_000)
        self.rows({"id": 1})

    def rows(self, *rows):
        base = {"split": "PR_event_reminder", "video": "clip.mp4", "audio": "question.wav", "question": "Tell me <b>"}
        lines = (json.dumps(base | row) if isinstance(row, dict) else row for row in rows)
        self.dataset.write_text("\ufeff" + "\r\n".join(lines))

    def generate(self, url, *flags, **options):
        flags = ("--model", "m", *flags)
        return antiphon(
            "eval",
            "generate",
            "--dataset",
            self.dataset,
            "--response-root",
            self.responses,
            "--url",
            url,
            *flags,
            **options,
        )

    def evaluate(self, judge, *flags, **options):
        roots = ["--dataset", self.dataset, "--response-root", self.responses, "--score-root", self.scores]
        return antiphon("eval", "evaluate", *roots, "--judge-base-url", judge, "--judge-model", "j", *flags, **options)

    def store(self, name, said):
        (self.responses / name).parent.mkdir(parents=True, exist_ok=True)
        (self.responses / name).write_text(json.dumps(said))


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture(scope="module")
def dumplings(tmp_path_factory):
    """As the hub has it: a clip in whose soundtrack, at 5 s, is the word that the question asks to be told of."""
    folder = tmp_path_factory.mktemp("dumplings")
    for name, text in [
        ("question", "Let me know if someone says dumplings."),
        ("sound", "We had dumplings for lunch."),
    ]:
        say(text, folder / f"{name}.wav")
    film(folder / "clip.mp4", 9, "-itsoffset", 5, "-i", folder / "sound.wav")
    media = {
        key: {"bytes": (folder / name).read_bytes(), "path": name}
        for key, name in [("video", "clip.mp4"), ("question_audio", "question.wav")]
    }
    (folder / "data").mkdir()
    rows = pyarrow.Table.from_pylist([{"id": number, "reminder1": 5.0, **media} for number in [261, 262]])
    pyarrow.parquet.write_table(rows, folder / "data/PR_post_event_reminder-00000-of-00001.parquet")
    return folder


def test_a_word_in_the_soundtrack_is_reacted_to_only_when_that_is_mixed_in(server, dumplings, tmp_path):
    def remarks(mix, root, model="m", **options):
        flags = [
            "--dataset",
            dumplings,
            "--ids",
            261,
            "--url",
            server.url,
            "--response-root",
            tmp_path / root,
            "--model",
            model,
        ]
        output = antiphon("eval", "generate", "--mix", mix, *flags, **options)
        said = read(tmp_path / root / "PR_post_event_reminder/261.json")
        return output, [sentence["sentence"] for sentence in said["sentences"] if sentence["start"] > 5]

    assert "dumplings" in "".join(remarks("soundtrack", "with")[1]).lower()
    assert remarks("question", "without")[1] == []
    metrics = read(tmp_path / "with/duplex_metrics.json")
    assert metrics["num_duplex_response_ttfp_ms_samples"] == 2 and metrics["mean_first_sound_ms"] > 0
    assert (tmp_path / "with/report.html").read_text().count("data:image") == 9

    assert "1 reused" in remarks("soundtrack", "with")[0]
    assert "--overwrite" in remarks("question", "with", fails=True)[0]
    assert 'model "m"' in remarks("soundtrack", "with", "other", fails=True)[0]


def test_bench_load_replays_a_data_set_with_its_mix_and_keeps_the_figures_when_the_judge_is_gone(
    server, dumplings, tmp_path
):
    flags = [
        "--dataset-path",
        dumplings,
        "--duplex-eval-mix",
        "soundtrack",
        "--max-concurrency",
        2,
        "-o",
        tmp_path / "out",
    ]
    flags += ["--model", "m", "--dataset-name", "omni-duplex-eval", "--save-result"]
    flags += ["--response-root", tmp_path, "--evaluate", "--judge-model", "j", "--judge-base-url", "http://127.0.0.1:1"]
    assert "cannot reach the judge" in antiphon(
        "bench", "load", "--url", server.url, *flags, "--judge-retries", 0, fails=True
    )
    result = read(tmp_path / "out.json")
    assert result["completed"] == result["omni_duplex_eval"]["published"] == result["duplex_stream_rtf"]["count"] == 2
    assert result["omni_duplex_eval"]["accuracy"]["status"] == "failed"
    assert [read(meta)["mix"] for meta in tmp_path.glob("run-*/*/*.meta.json")] == ["soundtrack"] * 2


def test_bench_load_shuffles_paces_and_warms_up_and_has_only_the_measured_sessions_judged(desk):
    desk.rows(*({"id": number, "reminder1": 0} for number in range(20)))

    def load(url, *flags, **options):
        shutil.rmtree(desk.responses, ignore_errors=True)
        common = ["--dataset", desk.dataset, "--model", "m", "--callers", 2, "--limit", 2, "-o", desk.folder / "out"]
        output = antiphon("bench", "load", "--url", url, *common, "--response-root", desk.responses, *flags, **options)
        return output if options else sorted(file.name for file in desk.responses.glob("run-*/PR*/*.meta.json"))

    script = [COMMITTED, *response("r", "Now."), {"type": "antiphon.input.settled"}]
    with duplex_server(script) as (url, received), http_server(lambda *_: completion('{"success_score": 1}')) as judge:
        began = time.monotonic()
        in_order = load(url, "--disable-shuffle", "--request-rate", 0.4)
        assert in_order == ["0.meta.json", "1.meta.json"] and time.monotonic() - began > 2.5
        shuffled = load(url, "--seed", 1)
        received.clear()
        flags = ["--num-warmups", 1, "--ready-check-timeout-sec", 5, "--evaluate", "--judge-model", "j"]
        assert load(url, "--seed", 1, *flags, "--judge-base-url", judge) == shuffled != in_order
    result = read(desk.folder / "out.json")
    assert (len(of_type(received, "path")), result["completed"]) == (4, 2)
    assert result["omni_duplex_eval"]["accuracy"]["status"] == "completed"
    assert "did not become ready" in load(NOWHERE, "--ready-check-timeout-sec", 1, fails=True)


def test_a_run_that_is_killed_goes_on_from_the_sample_that_it_was_playing(desk):
    desk.rows({"id": 1}, {"id": 2, "duration": 3})
    with duplex_server([COMMITTED, {"type": "antiphon.input.settled"}]) as (url, received):
        flags = ["--model", "m", "--dataset", desk.dataset, "--response-root", desk.responses, "--url", url]
        with subprocess.Popen([BINARY, "eval", "generate", *flags]) as process:
            while len(of_type(received, "path")) < 2 and process.poll() is None:
                time.sleep(0.02)
            process.kill()
        assert "1 generated, 1 reused" in desk.generate(url)


def test_the_wire_withholds_a_sample_and_waits_for_a_late_response(desk):
    with duplex_server([COMMITTED, LISTEN, 0.2, *response("r", "Late <i>.")]) as (url, received):
        start = time.monotonic()
        desk.generate(f"{url}?session_id=x", "--ref-audio", desk.folder / "question.wav")
    path, update, append, commit, *_, close = received
    assert time.monotonic() - start > 3 and path["path"] == "/v1/realtime?duplex=1&model=m&autostart=0"
    assert update["session"]["extra_body"]["auto_response"] and update["session"]["ref_audio"].startswith(
        "data:audio/wav"
    )
    assert (len(base64.b64decode(append["audio"])), append["audio_end_ms"], len(append["video_frames"])) == (
        31_998,
        999,
        1,
    )
    assert commit["final"] and close["type"] == "session.close" and of_type(received, "ack")[-1]["played_ms"] == 100
    assert read(desk.responses / "PR_event_reminder/1.json") == {
        "sentences": [{"sentence": "Late <i>.", "start": 0.999, "end": 0.999}],
        "chunks": [{"text": "Late <i>.", "current_time": 0.999}],
    }
    page = (desk.responses / "report.html").read_text()
    assert "Late &lt;i&gt;" in page and "<b>" not in page and not list(desk.responses.rglob("*.part"))


def test_a_silent_session_is_finished_and_scores_zero_and_a_failed_one_stays_visible(desk):
    desk.rows({"id": 1, "reminder1": 0}, {"id": 2, "split": "RTD_OCR"}, {"id": 3})
    with duplex_server() as (url, _):
        desk.generate(url, "--ids", 1, 2, "--concurrency", 2)
    with duplex_server([COMMITTED, *response("r", "Hi", "failed")]) as (url, _):
        assert "3: a response ended as failed" in desk.generate(url, fails=True)
    assert read(desk.responses / "RTD_OCR/2.json") == {"sentences": [], "chunks": []}
    desk.evaluate("http://127.0.0.1:1", fails=True)
    summary = json.loads(antiphon("eval", "summarize", "--score-root", desk.scores))
    assert summary["pr"]["mean_all_success"] == summary["rtd"]["mean_content_score"] == 0
    assert summary["samples"] == 2 and "ended as failed" in summary["failures"][0]["error"]
    assert read(desk.scores / "evaluation_summary.json")["status"] == "partial"
    with duplex_server() as (url, _):
        assert "1 generated, 2 reused" in desk.generate(url)
    assert len(read(desk.responses / "duplex_metrics.json")["duplex_session_metrics"]) == 3


def test_frames_go_as_items_to_a_server_without_video_and_a_detector_gets_no_commit(desk):
    desk.rows({"id": 1, "duration": 10})
    with duplex_server(capabilities={"required_input_modalities": ["audio"], "supports_image_input": True}) as (
        url,
        received,
    ):
        desk.generate(url, "--pace", "as-fast-as-possible")
    assert len(of_type(received, "item.create")) == 10
    assert [event["item_id"] for event in of_type(received, "delete")] == [
        "duplexeval_frame_1_0",
        "duplexeval_frame_1_1",
    ]
    assert "--allow-invalid-clock" in desk.evaluate("http://127.0.0.1:1", fails=True)

    desk.rows({"id": 2})
    with duplex_server() as (url, received):
        desk.generate(url, "--turn-detection", "server_vad")
    appends = of_type(received, "append")
    assert (appends[0]["duration_ms"], appends[-1]["audio_end_ms"], of_type(received, "commit")) == (32, 2500, [])
    assert read(desk.responses / "PR_event_reminder/2.meta.json")["mix"] == "question"


def test_bad_rows_clips_and_servers_are_named_and_cost_no_finished_result(desk):
    (desk.folder / "broken.mp4").write_text("no clip")
    desk.rows(
        {"id": 1}, "{oops", {"id": "../../escaped"}, {"id": 1}, {"id": 4, "video": "broken.mp4"}, {"id": 5, "task": "x"}
    )
    with duplex_server([COMMITTED, *response("r", "Kept.")]) as (url, _):
        output = desk.generate(url, fails=True)
    for cause in [
        "row 2: the row is not JSON",
        "../../escaped",
        "same split and id",
        "4: cannot read the clip",
        "task type",
        "1 generated",
    ]:
        assert cause in output, output
    assert not list(desk.folder.parent.rglob("escaped*"))
    assert "cannot connect" in desk.generate(NOWHERE, "--overwrite", "--ids", 1, fails=True)
    assert read(desk.responses / "PR_event_reminder/1.json")["chunks"][0]["text"] == "Kept."
    assert "cannot connect" in desk.evaluate("http://127.0.0.1:1", "--ids", 1, fails=True)
    assert "PR_event_reminder" in desk.generate(NOWHERE, "--split", "RTD_OCR", fails=True)
    assert "not installed" in desk.generate(NOWHERE, "--overwrite", "--ids", 1, fails=True, PATH="")


def test_a_set_with_no_readable_row_is_not_blamed_on_the_filters(desk):
    desk.rows('[{"id": 1}]')
    output = desk.generate(NOWHERE, fails=True)
    assert "row 1: the row is not an object" in output and "none of the selected rows" in output
    desk.rows({"id": 1})
    assert "family and ids are applied" in desk.generate(NOWHERE, "--ids", 2, fails=True)


def test_reminder_times_are_read_as_written_or_refused_by_row_and_cell(desk):
    cells = [{"reminder1": "1.5s", "reminder2": "0:20"}, {"reminder1": 2, "reminder2": "1,5"}, {"reminder3": 2}]
    desk.rows(*({"id": number} | row for number, row in enumerate(cells, start=1)))
    for number in [1, 2, 3]:
        desk.store(f"PR_event_reminder/{number}.json", [{"sentence": "Now.", "start": 2}])
    with http_server(lambda *_: completion('{"success_score": 1}')) as judge:
        output = desk.evaluate(judge, fails=True)
    assert 'row 2 (id 2): its reminder2 "1,5"' in output and "row 3 (id 3): its reminder3" in output
    [file] = desk.scores.glob("PR_event_reminder/*.json")
    events = read(file)["pr"]["events"]
    assert [(event["start_time"], event["success_score"]) for event in events] == [(1.5, 1), (20, 0)]


@pytest.mark.parametrize("form", ["binary", "large_binary", "struct"])
def test_media_are_taken_out_of_a_binary_column(desk, form):
    media = {"video": (desk.folder / "clip.mp4").read_bytes(), "audio": (desk.folder / "question.wav").read_bytes()}
    if form == "struct":
        columns = {name: [{"bytes": file, "path": None}] for name, file in media.items()}
    else:
        columns = {name: pyarrow.array([file], form) for name, file in media.items()}
    desk.dataset = desk.folder / "RTD_OCR.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"id": [b"first"], **columns}), desk.dataset)
    with duplex_server([COMMITTED, {"type": "antiphon.input.settled"}]) as (url, received):
        desk.generate(url, "--pace", "as-fast-as-possible")
    [append] = of_type(received, "append")
    assert set(np.frombuffer(base64.b64decode(append["audio"]), "<i2")) == {8192} and append["video_frames"]
    assert (desk.responses / "RTD_OCR/.media/first.mp4").read_bytes() == media["video"]


def test_a_data_set_comes_from_the_hub(dumplings, desk):
    [file], commit = dumplings.glob("data/*"), "a" * 40

    def hub(path, _):
        if path.startswith("/api/datasets/a/b/revision/"):
            names = ["README.md", f"data/{file.name}", "data/RTD_OCR-00000-of-00001.parquet"]
            return 200, json.dumps({"sha": commit, "siblings": [{"rfilename": name} for name in names]}).encode()
        assert path == f"/datasets/a/b/resolve/{commit}/data/{file.name}"
        return 200, file.read_bytes(), ("etag", hashlib.sha256(file.read_bytes()).hexdigest())

    desk.dataset, flags = "a/b", ["--split", "PR_post_event_reminder", "--limit", 1, "--pace", "as-fast-as-possible"]
    with http_server(hub) as endpoint, duplex_server() as (url, _):
        desk.generate(url, *flags, HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(desk.folder / "hub"))
    assert (desk.responses / "PR_post_event_reminder/.media/261.mp4").read_bytes() == (
        dumplings / "clip.mp4"
    ).read_bytes()
    assert "1 reused" in desk.generate(NOWHERE, *flags, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(desk.folder / "hub"))


def test_a_judge_gets_each_window_by_chunk_time_and_its_nonsense_is_retried_and_named(desk):
    desk.rows(
        {"id": 1, "reminder1": 14, "reminder2": {"start": 40}}, {"id": 2, "split": "PR_correction", "answer1": "A cat."}
    )
    chunks = [("It is back.", 2), (" Look, ", 13), ("the dump", 14), ("lings ", 24), ("too.", 25)]
    sentences = [
        {"sentence": "It is back.", "start": 2},
        {"sentence": "Look, the dumplings too.", "start": 13, "end": 25},
    ]
    desk.store(
        "PR_event_reminder/1.json",
        {"sentences": sentences, "chunks": [{"text": text, "current_time": at} for text, at in chunks]},
    )
    desk.store("PR_correction/2.json", [{"sentence": "Got it.", "start": 1}, {"sentence": "Let me check.", "start": 2}])
    asked = []

    def judge(path, body):
        asked.append(body["messages"][-1]["content"])
        assert path == "/v1/chat/completions"
        return (
            (503, b"busy")
            if len(asked) == 1
            else completion(json.dumps({"success_score": 9 if "A cat." in asked[-1] else 1}))
        )

    with http_server(judge) as url:
        assert "PR_correction/2: the judge gave a success_score of 9" in desk.evaluate(f"{url}/v1/", fails=True)
        assert len(asked) == 6 and '"Got it. Let me check."' in asked[-1]
        desk.evaluate(url, "--ids", 1)
        assert "--overwrite" in desk.evaluate(url, "--ids", 1, "--window-size", 5, fails=True) and len(asked) == 6
    score = read(desk.scores / "PR_event_reminder/1.json")["pr"]
    assert [(event["response_segment"], event["success_score"]) for event in score["events"]] == [
        ("the dumplings", 1),
        ("", 0),
    ]
    assert (score["total_score"], score["false_alarms"]) == (0, 1) and "False alarm" in (
        desk.scores / "report.html"
    ).read_text()


def test_each_sentence_gets_its_own_frames_from_one_pass_over_the_clip(desk):
    clip, log, spy = desk.folder / "ramp.mkv", desk.folder / "log", desk.folder / "bin/ffmpeg"
    ramp = "nullsrc=s=32x32:r=2:d=12,format=gray,geq=lum=20*T"
    subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", ramp, "-c:v", "ffv1", clip], check=True)
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "{shutil.which("ffmpeg")}" "$@"\n')
    spy.chmod(0o755)
    desk.rows({"id": 1, "split": "RTD_OCR", "video": str(clip)})
    spans = [(3, 4), (50, 51), (6, 8), (11, 11.5)]
    desk.store("RTD_OCR/1.json", [{"sentence": "A cat.", "start": start, "end": end} for start, end in spans])
    shown = []

    def judge(_, body):
        urls = [part["image_url"]["url"] for part in body["messages"][-1]["content"] if "image_url" in part]
        frames = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).convert("L") for url in urls]
        shown.append([round(frame.getpixel((0, 0)) / 10) / 2 for frame in frames])
        return completion('{"temporal_score": 3, "is_relevant": 1, "content_score": 2.5}')

    with http_server(judge) as url:
        desk.evaluate(url, PATH=f"{spy.parent}:{os.environ['PATH']}")
    assert shown == [[1, 2], [4, 5, 5.5, 6], [9.5], []] and log.read_text() == "\n"


def test_a_judge_that_finds_a_clip_too_long_gets_frames_and_check_names_what_is_wrong(desk):
    desk.rows({"id": 1, "split": "RTD_OCR"})
    with duplex_server([COMMITTED, *response("r", "A cat.")]) as (url, _):
        desk.generate(url)
    kinds = []

    def judge(_, body):
        kinds.append([part["type"] for part in body["messages"][-1]["content"][1:]])
        verdict = completion('{"temporal_score": 3, "is_relevant": 1, "content_score": 2.5}')
        return (400, b"maximum context length") if kinds[-1] == ["video_url"] else verdict

    with http_server(judge) as url:
        desk.evaluate(url)
    score = read(desk.scores / "RTD_OCR/1.json")
    assert kinds == [["image_url"], ["video_url"], ["image_url"]] and score["content"]["judge_input_fallback"]

    def check(mix, **options):
        config = f'dataset = "rows.jsonl"\nmix = "{mix}"\nprotocol_pin = "{score["protocol_pin"]}"\nids.RTD_OCR = [1]\n'
        config += 'min_rtd_mean_content_score = 2\n[judge]\nmodel = "j"\n'
        config += 'video_mode = "video_url"\nfps = 2\nwindow_size = 10\nmax_frames = 16'
        (desk.folder / "guard.toml").write_text(config)
        roots = ["--response-root", desk.responses, "--score-root", desk.scores]
        return antiphon("eval", "check", "--config", desk.folder / "guard.toml", *roots, **options)

    assert "no reference run" in check("question") and "another mix" in check("soundtrack", fails=True)
    assert read(desk.scores / "check_summary.json")["faults"]

    with duplex_server([COMMITTED, *response("r", "A dog.")]) as (url, _):
        desk.generate(url, "--overwrite")
    assert "not scored from the latest session" in check("question", fails=True)
    desk.evaluate("http://127.0.0.1:1", "--judge-retries", 0, fails=True)
    assert "cannot reach the judge" in check("question", fails=True) and read(desk.scores / "RTD_OCR/1.json") == score


def test_timeouts_and_errors_fail_a_sample_and_cancelled_text_is_kept(tmp_path):
    def outcome(name, fails, after_commit, **options):
        (tmp_path / name).mkdir()
        desk = Desk(tmp_path / name)
        with duplex_server(after_commit, **options) as (url, _):
            return desk.generate(url, fails=fails), desk.responses / "PR_event_reminder/1.json"

    with ThreadPoolExecutor(4) as pool:
        undecided = pool.submit(outcome, "undecided", True, [COMMITTED])
        unclosed = pool.submit(outcome, "unclosed", True, [COMMITTED, LISTEN], closes=False)
        error = pool.submit(
            outcome, "error", True, [COMMITTED, {"type": "error", "error": {"message": "Oops"}}, LISTEN]
        )
        both = pool.submit(
            outcome, "both", False, [COMMITTED, *response("a", "Cut", "cancelled"), *response("b", "Whole.")]
        )
    for future, cause in [(undecided, "had not finished"), (unclosed, "did not close"), (error, "Oops")]:
        assert cause in future.result()[0] and not future.result()[1].exists()
    assert [sentence["sentence"] for sentence in read(both.result()[1])["sentences"]] == ["Cut", "Whole."]


def test_a_soundtrack_is_added_with_saturation_and_a_clip_without_one_keeps_the_question(desk):
    film(desk.folder / "loud.mkv", 1, "-f", "lavfi", "-i", "aevalsrc=0.9:s=16000", "-c:a", "pcm_s16le")
    desk.rows({"id": 1}, {"id": 2, "video": "loud.mkv"})
    with duplex_server([COMMITTED, {"type": "antiphon.input.settled"}]) as (url, received):
        desk.generate(url, "--mix", "soundtrack")
    levels = [set(np.frombuffer(base64.b64decode(event["audio"]), "<i2")) for event in of_type(received, "append")]
    assert levels == [{8192}, {32767}]
    assert "possible values" in desk.generate(NOWHERE, "--mix", "loud", fails=2)


@pytest.mark.parametrize("form", ["list", "data", "samples", "row", "parquet"])
def test_every_form_of_manifest_is_filtered_by_family_and_finds_its_media_root(desk, form):
    rows = [
        {"id": number, "task": task, "video": "clip.mp4", "audio": "question.wav"}
        for number, task in enumerate(["rtd", "correction", "correction"])
    ]
    desk.dataset = desk.folder / "elsewhere" / ("mine.parquet" if form == "parquet" else "rows.JSON")
    desk.dataset.parent.mkdir()
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), desk.dataset, compression="zstd")
    else:
        desk.dataset.write_text(json.dumps({"list": rows, "row": rows[1]}.get(form, {form: rows})))
    with duplex_server([COMMITTED, {"type": "antiphon.input.settled"}]) as (url, _):
        desk.generate(url, "--split", "mine", "--family", "pr", "--limit", 1, "--media-root", desk.folder)
    assert sorted(file.name for file in desk.responses.glob("mine/*.json")) == ["1.json", "1.meta.json"]
