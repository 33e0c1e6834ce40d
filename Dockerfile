# docker build -t antiphon .                       for a CPU
# docker build -t antiphon:cuda --target cuda .    for NVIDIA's GPUs
# docs/deployment.md says how to run them.

FROM rust:1.95-slim-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY kernels/built kernels/built
COPY src src
RUN cargo build --release --locked

FROM debian:bookworm-slim AS runtime
# For downloads, the health check, voices that are not English, and compressed audio.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl espeak-ng ffmpeg \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init --create-home antiphon \
    && install -d -o antiphon -g antiphon /cache
WORKDIR /opt/antiphon
COPY LICENSE src/speech/english/CMUDICT-LICENSE src/models/vad/SILERO-LICENSE src/models/smart_turn/SMART-TURN-LICENSE ./
COPY configs configs
COPY --from=build /build/target/release/antiphon /usr/local/bin/
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# The downloaded models and their packed weights both go here.
ENV XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000/tcp 8000/udp
# The first start downloads the models. Status 22 is a refusal in plain HTTP; any other failure may mean TLS.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD curl -fs --noproxy '*' http://127.0.0.1:8000/health/ready \
    || { [ $? != 22 ] && curl -fsk --noproxy '*' https://127.0.0.1:8000/health/ready; } || exit 1
ENTRYPOINT ["antiphon"]

# The kernels are in the binary, and NVIDIA's container toolkit mounts the driver, so no CUDA image is needed.
FROM runtime AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# With no GPU it stops and says why, where `auto` would take the CPU.
CMD ["serve", "--host", "0.0.0.0", "--device", "cuda"]

FROM runtime AS cpu
# On this address it refuses to start without ANTIPHON_API_KEYS.
CMD ["serve", "--host", "0.0.0.0"]
