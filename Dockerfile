FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends jq
WORKDIR /source
COPY . .
# The caches keep the compiled libraries from one build to the next. `touch` makes Cargo compile weirgate's own code
# every time: it compares the times of files, and would otherwise trust what another checkout left in the cache.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,id=weirgate-target,sharing=locked,target=/source/target \
    find crates console -type f -exec touch {} + \
    && cargo build --release --locked \
    && strip -o weirgate target/release/weirgate \
    && packaging/notices >NOTICES

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7420 --user-group --create-home --home-dir /var/lib/weirgate weirgate
COPY --from=build /source/weirgate /usr/local/bin/weirgate
COPY --from=build /source/LICENSE /source/NOTICES /usr/local/share/doc/weirgate/
USER 7420:7420
WORKDIR /var/lib/weirgate
VOLUME /var/lib/weirgate
# So `serve` starts only with WEIRGATE_TOKENS, or WEIRGATE_INSECURE=true.
ENV WEIRGATE_LISTEN=0.0.0.0:7420
EXPOSE 7420
ENTRYPOINT ["weirgate"]
CMD ["serve"]
