"""Installing, as a user does it. Each way compiles the program again, so only `tests/run install` runs these."""

import shutil
import subprocess
import tarfile

import pytest
import soundfile
from caller import ROOT, SPEECH
from conftest import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def from_git(folder):
    """What has been committed."""
    subprocess.run(["git", "clone", "--quiet", "--no-local", ROOT, folder], check=True)
    return ["--git", folder.as_uri(), "antiphon"]


def from_the_package(folder):
    command = ["cargo", "package", "--locked", "--no-verify", "--allow-dirty", "--target-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    [package] = folder.glob("package/*.crate")
    assert package.stat().st_size < 10e6
    with tarfile.open(package) as archive:
        archive.extractall(folder, filter="data")
    return ["--path", folder / package.stem]


@pytest.mark.parametrize("source", [from_git, from_the_package])
def test_the_installed_program_serves_a_turn_with_its_sources_gone(source, tmp_path):
    # A copy of the checkout's build, for its dependencies. Installing into that itself would replace its binary.
    build, program = tmp_path / "build", tmp_path / "bin/antiphon"
    shutil.copytree(
        ROOT / "target/release", build / "release", ignore=shutil.ignore_patterns("*antiphon*", "incremental")
    )
    command = ["cargo", "install", "--locked", "--root", tmp_path, "--target-dir", build, *source(tmp_path / "source")]
    subprocess.run(command, cwd=tmp_path, check=True)
    for folder in (build, tmp_path / "source"):
        shutil.rmtree(folder)
    assert str(ROOT).encode() not in program.read_bytes()

    shutil.copy(ROOT / "configs/tiny.toml", tmp_path)
    command = [program, "serve", "--port", "0", "--config", "tiny.toml"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            talk = [program, "talk", SPEECH / "france.flac", "-o", "reply.wav", "--url", Server(process).url]
            assert "Paris" in subprocess.check_output(talk, cwd=tmp_path, text=True, timeout=300)
        finally:
            process.kill()
    assert soundfile.info(tmp_path / "reply.wav").duration > 0.3
