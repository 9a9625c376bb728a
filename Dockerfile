ARG BASE=docker.io/library/debian:trixie-slim

FROM $BASE AS build
WORKDIR /src
# Debian's archive keeps one version of a package, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
        gcc libc6-dev libcurl4-gnutls-dev libexpat1-dev libhwloc-dev libjansson-dev \
        libmicrohttpd-dev libopenblas-dev libsqlite3-dev libxxhash-dev make nettle-dev pkg-config \
 && rm -rf /var/lib/apt/lists/*
COPY . .
RUN make -j"$(nproc)" LDFLAGS=-s build/attnd

FROM $BASE
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
        ca-certificates libcurl3t64-gnutls libexpat1 libhwloc15 libjansson4 libmicrohttpd12t64 \
        libopenblas0-pthread libsqlite3-0 libxxhash0 wget \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 65532 -g 65532 -m 700 /var/lib/attnd
COPY --from=build /src/build/attnd /usr/local/bin/

# On this address, attnd starts only with ATTND_API_KEY or ATTND_ALLOW_ANONYMOUS=true.
# attnd calls OpenBLAS from threads of its own, so OpenBLAS need start none.
ENV ATTND_HOST=0.0.0.0 ATTND_PORT=8080 OPENBLAS_NUM_THREADS=1
USER 65532:65532
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s CMD ["sh", "-c", \
    "wget -qO /dev/null -t 1 --no-proxy --no-check-certificate http${ATTND_TLS_CERT:+s}://127.0.0.1:$ATTND_PORT/healthz"]
ENTRYPOINT ["attnd"]
