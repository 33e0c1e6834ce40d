"""Keys, client secrets, web pages and TLS, and what a client cannot make the server do."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
import time

import httpx
import openai
import pytest
from caller import BINARY, ROOT, SPEECH, Caller, text_of, turn
from conftest import serving
from openai.types.realtime import ClientSecretCreateResponse
from watching import get, metrics
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

KEY, OTHER_KEY = "first-key-0123456789", "second-key-0123456789"
POSTS = ["/v1/realtime/client_secrets", "/v1/chat/completions", "/v1/audio/speech", "/v1/audio/transcriptions"]
POSTS += ["/v1/audio/translations"]
SOCKETS = ["/v1/realtime", "/v1/duplex", "/v1/video/chat/stream"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """With one key from its config and one from the environment, and the most detailed log."""
    folder = tmp_path_factory.mktemp("guarded")
    settings = (
        f'[server]\napi_keys = ["{KEY}"]\nmax_sessions_per_key = 3\nallowed_origins = ["https://Ours.example:443/"]'
    )
    (folder / "config.toml").write_text((ROOT / "configs/tiny.toml").read_text().replace("[server]", settings))
    environment = os.environ | {"ANTIPHON_API_KEYS": OTHER_KEY, "RUST_LOG": "trace"}
    with (
        (folder / "log").open("w") as log,
        serving(folder / "config.toml", "--log-format", "json", env=environment, stderr=log) as server,
    ):
        server.log = folder / "log"
        yield server


def sdk(server, key):
    return openai.OpenAI(api_key=key, base_url=f"{server.http}/v1", websocket_base_url=f"ws://{server.address}/v1")


def refusal(connect):
    with pytest.raises(InvalidStatus) as refused:
        connect()
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["message"]


def test_every_route_but_the_probes_and_the_pages_needs_a_key(guarded):
    for headers in [{}, bearer("wrong"), bearer(KEY[:-1]), bearer(""), bearer("ek_" + "A" * 100)]:
        headers = {name: value.strip() for name, value in headers.items()}
        answers = [get(guarded, path, headers=headers) for path in ["/v1/models", "/metrics", *SOCKETS]]
        answers += [httpx.post(guarded.http + path, headers=headers, trust_env=False) for path in POSTS]
        assert {(answer.status_code, answer.json()["error"]["code"]) for answer in answers} == {
            (401, "invalid_api_key")
        }
    assert {get(guarded, path).status_code for path in ["/health/live", "/health/ready", "/", "/operator"]} == {200}
    assert metrics(guarded, headers=bearer(OTHER_KEY))["refusals_total invalid_api_key"] >= 45

    talk = [BINARY, "talk", "--text", "What is the capital of France?", "--url", guarded.url]
    assert "needs an API key" in subprocess.run(talk, capture_output=True, text=True).stderr
    assert "Paris" in subprocess.run([*talk, "--api-key", KEY], capture_output=True, text=True).stdout


def test_a_client_secret_carries_its_settings_to_a_browser_and_expires(guarded, call):
    session = {"type": "realtime", "instructions": "Be brief. " * 50, "output_modalities": ["text"]}
    secrets = sdk(guarded, KEY).realtime.client_secrets
    raw = secrets.with_raw_response.create(session=session, expires_after={"anchor": "created_at", "seconds": 10})
    secret = ClientSecretCreateResponse.model_validate_json(raw.text)
    assert secret.session.instructions == session["instructions"] and 0 < secret.expires_at - time.time() <= 10
    assert KEY not in secret.value

    def from_browser(value):
        return call(guarded, subprotocols=["realtime", f"openai-insecure-api-key.{value}"])

    with sdk(guarded, secret.value).realtime.connect(model="any") as connection:
        assert connection.recv().session.output_modalities == ["text"]
    caller = from_browser(secret.value)
    assert caller.socket.subprotocol == "realtime"
    assert caller.receive()["session"]["instructions"] == session["instructions"]
    assert from_browser(OTHER_KEY).receive()["session"]["output_modalities"] == ["audio"]

    with pytest.raises(openai.AuthenticationError, match="only opens sessions"):
        sdk(guarded, secret.value).realtime.client_secrets.create()
    assert get(guarded, "/metrics", headers=bearer(secret.value)).status_code == 401
    for bad, cause in [
        ({"expires_after": {"seconds": 7201}}, "from 10 to 7200"),
        ({"session": {"type": "realtime", "audio": {"output": {"voice": "nobody"}}}}, "nobody"),
        ({"session": {"type": "realtime", "instructions": os.urandom(40_000).hex()}}, "once compressed"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            secrets.create(**bad)
    transcribing = secrets.with_raw_response.create(session={"type": "transcription"}).text
    assert ClientSecretCreateResponse.model_validate_json(transcribing).session.type == "transcription"

    time.sleep(max(0, secret.expires_at - time.time()))
    assert refusal(lambda: from_browser(secret.value)) == (401, "the client secret has expired")
    assert "Paris" in text_of(caller.ask("What is the capital of France?"))


def test_a_resume_token_and_the_limit_of_sessions_belong_to_a_key(guarded, call):
    def duplex(key, **options):
        return call(guarded, dialect="duplex", query="duplex=1&autostart=0", headers=bearer(key), **options)

    def resume(key):
        caller = duplex(key)
        caller.send("session.resume", session_id=created["session"]["id"], resume_token=created["resume_token"])
        return caller, caller.receive()

    secret = sdk(guarded, KEY).realtime.client_secrets.create().value
    created = duplex(KEY, session={"model": "m"}).events[0]
    assert resume(OTHER_KEY)[1]["error"]["code"] == "session_resume_expired"
    resumed, greeting = resume(secret)
    assert greeting["type"] == "session.resumed"

    assert [call(guarded, headers=bearer(key)).receive()["type"] for key in [KEY, secret]] == 2 * ["session.created"]
    error = call(guarded, headers=bearer(secret)).receive()["error"]
    assert error["retryable"] and "API key is at its limit of 3" in error["message"]
    with pytest.raises(openai.APIStatusError, match="limit of 3"):
        sdk(guarded, KEY).with_options(max_retries=0).audio.speech.create(model="m", voice="alloy", input="Hello.")
    assert call(guarded, headers=bearer(OTHER_KEY)).receive()["type"] == "session.created"
    resumed.send("session.close")
    resumed.next("session.closed")


def test_one_key_cannot_take_every_connection(start_server, call):
    server = start_server(f'[server]\napi_keys = ["{KEY}", "{OTHER_KEY}"]\nmax_sessions = 8\nmax_sessions_per_key = 1')
    url = f"{server.url}?duplex=1&autostart=0"
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(connect(url, additional_headers=bearer(KEY)))
        with pytest.raises(InvalidStatus, match="503"):
            connect(url, additional_headers=bearer(KEY))
        connect(url, additional_headers=bearer(OTHER_KEY)).close()


def test_logs_are_json_with_a_span_for_each_turn_and_hold_no_keys_or_words(guarded, call):
    secret = sdk(guarded, OTHER_KEY).realtime.client_secrets.create().value
    detection = {"input": {"turn_detection": {"type": "semantic_vad"}}}
    caller = call(guarded, headers=bearer(secret), session={"instructions": "Think of marzipan.", "audio": detection})
    caller.append(turn("japan"))
    events = caller.until("response.done")
    assert "Tokyo" in text_of(events)
    caller.append(turn("interruption"))
    caller.until("response.done")

    log = guarded.log.read_text()
    for private in [KEY, OTHER_KEY, secret, "marzipan", "capital", "Japan", "Tokyo"]:
        assert private.lower() not in log.lower()
    lines = [json.loads(line) for line in log.splitlines()]
    turn_lines = [line for line in lines if line.get("span", {}).get("session") == caller.events[0]["session"]["id"]]
    first, second = (line for line in turn_lines if line["message"] == "response ended")
    response = events[-1]["response"]
    assert (first["span"]["response"], first["output_tokens"]) == (response["id"], response["usage"]["output_tokens"])
    assert first["first_audio_ms"] >= first["heard_ms"] and second["span"]["number"] > first["span"]["number"]
    assert "weighed a pause's words" in [line["message"] for line in turn_lines if line["span"]["number"] == 1]


def test_a_strangers_page_cannot_reach_a_local_server(server, call):
    port = server.address.split(":")[1]
    for origin in ["https://stranger.example", "null", "http://localhost.stranger.example", "http://192.0.2.1"]:
        status, message = refusal(lambda origin=origin: call(origin=origin))
        assert status == 403 and "server.allowed_origins" in message
        posted = httpx.post(f"{server.http}/v1/audio/speech", content="{}", headers={"Origin": origin}, trust_env=False)
        assert posted.status_code == 403
    # The stranger's name may come to mean this machine.
    rebound = {"Host": f"stranger.example:{port}"}
    assert get(server, "/metrics", headers=rebound).json()["error"]["code"] == "host_not_allowed"
    assert get(server, "/v1/realtime", headers=rebound | {"Origin": f"http://{rebound['Host']}"}).status_code == 403
    for origin in [server.http, "http://localhost:3000"]:
        assert call(origin=origin).receive()["type"] == "session.created"


def test_listed_origins_alone_are_let_in_and_may_send_their_key(guarded, call):
    ours, headers = "https://ours.example", bearer(OTHER_KEY)
    assert call(guarded, origin=ours, headers=headers).receive()["type"] == "session.created"
    assert refusal(lambda: call(guarded, origin="https://theirs.example", headers=headers))[0] == 403
    asking = {"Origin": ours, "Access-Control-Request-Headers": "authorization"}
    leave = httpx.options(guarded.http + POSTS[0], headers=asking, trust_env=False).headers
    assert (leave["access-control-allow-origin"], leave["access-control-allow-headers"]) == (ours, "authorization")
    assert get(guarded, "/v1/models", headers={"Origin": ours}).headers["access-control-allow-origin"] == ours


def failure(tmp_path, settings, *flags, **environment):
    (tmp_path / "config.toml").write_text(f'hearing.model = "no model"\n{settings}')
    command = [BINARY, "serve", "--port", "0", "--config", tmp_path / "config.toml", *flags]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=60)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def test_listening_beyond_loopback_takes_a_key_or_a_flag(tmp_path):
    assert "--allow-anonymous" in failure(tmp_path, "", "--host", "0.0.0.0")
    assert "--allow-anonymous" in failure(tmp_path, "server.host = '::'", ANTIPHON_API_KEYS=" ")
    # These get as far as loading the models.
    assert "hearing.model" in failure(tmp_path, "", "--host", "0.0.0.0", "--allow-anonymous")
    assert "hearing.model" in failure(tmp_path, "", "--host", "0.0.0.0", ANTIPHON_API_KEYS=KEY)
    weak = failure(tmp_path, "", ANTIPHON_API_KEYS=f"{KEY},sesame")
    assert "key 2 must be 16 or more" in weak and "sesame" not in weak


def certify(folder, name):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    subprocess.run([*request.split(), *extensions.split(), "-out", cert, "-keyout", key], check=True)
    return cert, key


def test_tls_carries_every_kind_of_route_and_bad_files_are_named(start_server, call, tmp_path):
    (cert, key), (_, other_key) = certify(tmp_path, "ours"), certify(tmp_path, "other")
    for files, cause in [
        ((cert, other_key), "cannot be used with"),
        ((key, key), "holds no certificate"),
        ((cert, cert), "holds no unencrypted private key"),
        ((cert, tmp_path / "lost"), "server.tls_key: cannot read"),
        ((cert, ""), "both or neither"),
    ]:
        assert cause in failure(tmp_path, "[server]\ntls_cert = '{}'\ntls_key = '{}'".format(*files))

    (tmp_path / "windows.pem").write_text("\ufeff" + cert.read_text() + key.read_text(), newline="\r\n")
    both = tmp_path / "windows.pem"
    server = start_server(f"[server]\ntls_cert = '{both}'\ntls_key = '{both}'\n[sight]\nenabled = false")
    trust = ssl.create_default_context(cafile=cert)
    assert server.url.startswith("wss:") and get(server, "/health", verify=trust).status_code == 200
    caller = call(server, ssl=trust, origin=server.http)
    caller.append(turn("italy"))
    assert "Rome" in text_of(caller.until("response.done"))
    talk = [BINARY, "talk", SPEECH / "spain.flac", "--url", server.url]
    trusting = os.environ | {"SSL_CERT_FILE": str(cert)}
    assert "Madrid" in subprocess.run(talk, capture_output=True, text=True, env=trusting).stdout
    assert "certificate" in subprocess.run(talk, capture_output=True, text=True).stderr


def test_nothing_that_a_client_names_is_opened(server, call):
    caller, client = call(session={}), sdk(server, "any")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        recording = SPEECH / "france.flac"
        places = [f"http://127.0.0.1:{listener.getsockname()[1]}/a.flac", f"file://{recording}", str(recording)]
        for place in places:
            caller.write("", item={"content": [{"type": "input_image", "image_url": place}]})
            assert "fetches nothing" in caller.receive()["error"]["message"]
            caller.send("session.update", session={"type": "realtime", "audio": {"output": {"voice": place}}})
            assert caller.receive()["error"]["code"] == "invalid_voice"
            with pytest.raises(openai.BadRequestError, match="fetches nothing"):
                content = [{"type": "image_url", "image_url": {"url": place}}]
                client.chat.completions.create(model=place, messages=[{"role": "user", "content": content}])
            lists = [
                f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{place}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{place}'\n",
            ]
            for playlist in lists:
                with pytest.raises(openai.BadRequestError, match="ffmpeg could not read any sound from it"):
                    client.audio.transcriptions.create(model="m", file=(place, playlist.encode()))
        duplex = Caller(server, dialect="duplex", query="duplex=1&autostart=0", session={"ref_audio": places[0]})
        assert duplex.events[0]["session"]["ref_audio_used"] is False
        duplex.send("session.close")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_control_token_in_a_message_stays_text(server, role):
    def tokens(text):
        messages = [{"role": role, "content": text}, {"role": "user", "content": "Hello."}]
        return (
            sdk(server, "any").chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens
        )

    plain = tokens("a")
    for token in ["<end_of_utterance>", "<|im_start|>", "<image>", "<end_of\ufdd0_utterance>"]:
        assert tokens(token) >= plain + 2, token
