# docker build --target gateway --tag coda-gateway .
# docker build --tag coda-worker .

FROM python:3.12-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# The gateway, `coda bench` and `coda trace`. No vLLM, torch or CUDA.
FROM python:3.12-slim AS gateway
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    --mount=source=requirements.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock /wheel/*.whl \
    && useradd --no-log-init --create-home --uid 2000 --gid 0 coda
USER 2000:0
EXPOSE 8000
ENTRYPOINT ["coda"]
CMD ["--help"]

# Official vLLM with Coda beside it. The extra adds NIXL if it is missing, and no other is
# named, so vLLM and torch stay as they are.
FROM vllm/vllm-openai:v0.35.0 AS worker
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --system --no-cache --compile-bytecode "$(echo /wheel/*.whl)[remote]"
EXPOSE 8000
ENTRYPOINT ["coda"]
CMD ["--help"]
