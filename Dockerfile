# Any base with apt, whose python3 is 3.11 or later. See docs/jobs.md.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates curl git procps python3 python3-venv ripgrep \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements.txt locks/serve.txt locks/dev.txt /locks/
RUN python3 -m venv /opt/mini-agent \
    && /opt/mini-agent/bin/pip install --quiet --require-hashes --no-deps \
        --requirement /locks/requirements.txt --requirement /locks/serve.txt
# The build back end is locked too, and stays out of the image.
RUN sed -En '/^(hatchling|packaging|pathspec|pluggy|tomlkit|trove-classifiers)==/,/[^\\]$/p' \
        /locks/dev.txt > /locks/build.txt \
    && python3 -m venv /opt/build \
    && /opt/build/bin/pip install --quiet --require-hashes --requirement /locks/build.txt
COPY . .
RUN /opt/build/bin/hatchling build --target wheel \
    && /opt/mini-agent/bin/pip install --quiet --no-deps --no-index dist/*.whl

FROM system
COPY --from=build /opt/mini-agent /opt/mini-agent
# The owner of the project's files. Only our commands go on PATH, so `python3` is the system's.
ARG USER_ID=1000
RUN useradd --create-home --non-unique --uid "${USER_ID}" agent \
    && install -d -o agent -g agent /data /project \
    && ln -s /opt/mini-agent/bin/mini-agent* /usr/local/bin/
USER agent
ENV LANG=C.UTF-8
WORKDIR /project
EXPOSE 8010
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8010/readyz"]
CMD ["mini-agent-serve", "--host", "0.0.0.0", "--data", "/data"]
