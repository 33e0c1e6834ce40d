"""Whisper large-v3-turbo with its real weights. They are 1.6 GB, so only `tests/run turbo` runs these."""

import numpy as np
import pytest
from caller import pcm, speech, transcribe, words
from standin import driver, unit_tests

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_its_logits_equal_those_of_transformers():
    assert unit_tests("real_turbo_equals_transformers", None) == 1


def test_it_agrees_under_emulation():
    assert unit_tests("real_turbo_agrees_on_a_gpu", driver()) == 1


def test_it_hears_words_and_makes_none_of_noise(start_server, monkeypatch):
    monkeypatch.setattr("caller.PATIENCE", 600)
    hearing = "hearing.model = 'openai/whisper-large-v3-turbo'\n"
    server = start_server(hearing + "thinker.enabled = false\ncompute.weight_cache = false")
    assert transcribe(server, pcm(speech("france"))) == "What is the capital of France?"
    assert words(transcribe(server, pcm(speech("no")))) == ["no"]
    hiss, seconds = np.random.default_rng(1).normal(0, 0.02, 48_000), np.arange(48_000) / 24_000
    chime = 0.1 * np.sin(2 * np.pi * 880 * seconds) * np.exp(-3 * seconds)
    assert [transcribe(server, pcm(noise)) for noise in (hiss, chime)] == ["", ""]
