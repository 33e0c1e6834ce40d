# Shared by tests/run and .ci/run, from the repository's root. Everything that they install goes under target/.
# shellcheck shell=bash

# need PROGRAM DEBIAN_PACKAGE
need() {
    command -v "$1" >/dev/null && return
    command -v apt-get >/dev/null || { echo "please install $1" >&2; exit 1; }
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get -qq update
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "$2" >/dev/null
}

# python_env FOLDER REQUIREMENTS: a virtual environment, made again when its requirements change.
python_env() {
    cmp -s "$2" "$1/requirements.txt" && return
    need python3 python3
    python3 -c 'import ensurepip' 2>/dev/null || need python3-venv python3-venv
    python3 -m venv --clear "$1"
    "$1/bin/pip" install -q --disable-pip-version-check -r "$2"
    cp "$2" "$1/requirements.txt"
}

# conda-forge's build, as a remote thinker.
need_llama_server() {
    [ -x target/llama-env/bin/llama-server ] && return
    command -v micromamba >/dev/null || { echo "please install micromamba, or put llama-server in target/llama-env/bin" >&2; exit 1; }
    micromamba create -q -y -p "$PWD/target/llama-env" -c conda-forge 'llama.cpp=9222=cpu*' >/dev/null
}

# Kokoro's voices, from their makers' package.
need_kokoro_voices() {
    [ -d target/kokoro-voices ] && return
    need npm npm
    mkdir -p target/kokoro-js
    (cd target/kokoro-js && tar -xzf "$(npm pack --silent kokoro-js@1.2.1)" package/voices)
    mv target/kokoro-js/package/voices target/kokoro-voices
    rm -r target/kokoro-js
}

# OpenAI's Agents SDK, as its makers bundle it for browsers.
need_agents_sdk() {
    local bundle=openai-realtime-agents.umd.js
    [ -f target/agents-realtime/$bundle ] && return
    need npm npm
    mkdir -p target/agents-realtime
    (cd target/agents-realtime && tar -xzf "$(npm pack --silent @openai/agents-realtime@0.20.0)" --strip-components 3 package/dist/bundle/$bundle)
}

# A linter for Dockerfiles, with BuildKit's rules and hadolint's.
need_tally() {
    mkdir -p target
    echo tally-cli==0.45.0 >target/tally-requirements.txt
    python_env target/tally-env target/tally-requirements.txt
}
