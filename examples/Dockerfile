# prefixstore on the official vLLM image. From the repository's root:
#   docker build -f examples/Dockerfile -t prefixstore .
# This file has not been built. See docs/deployment.md for what was checked.
FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY prefixstore /tmp/source/prefixstore
COPY cli /tmp/source/cli
RUN python3 -m pip install --no-cache-dir /tmp/source \
    && rm -r /tmp/source \
    && useradd --uid 10001 --create-home prefixstore \
    && install -d -o 10001 -m 700 /store

USER 10001
ENV HOME=/home/prefixstore PREFIXSTORE_STORE=/store
WORKDIR /home/prefixstore
ENTRYPOINT ["prefixstore"]
CMD ["serve"]
