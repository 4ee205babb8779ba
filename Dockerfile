FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && strip target/release/weirgate
RUN apt-get update && apt-get install -y --no-install-recommends jq && packaging/notices >NOTICES

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7420 --user-group --create-home --home-dir /var/lib/weirgate weirgate
COPY --from=build /source/target/release/weirgate /usr/local/bin/weirgate
COPY --from=build /source/LICENSE /source/NOTICES /usr/local/share/doc/weirgate/
USER 7420:7420
WORKDIR /var/lib/weirgate
VOLUME /var/lib/weirgate
# So `serve` starts only with WEIRGATE_TOKENS, or WEIRGATE_INSECURE=true.
ENV WEIRGATE_LISTEN=0.0.0.0:7420
EXPOSE 7420
ENTRYPOINT ["weirgate"]
CMD ["serve"]
