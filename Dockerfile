# Three images: `docker build --target gateway .`, and likewise model-cpu and model-cuda.
# A model image runs a verifier, a proposer or `paceline up`.

FROM python:3.12-slim-bookworm AS base

FROM base AS compiler
# Debian drops superseded versions, so a pinned one would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM compiler AS tools
RUN pip install --no-cache-dir uv==0.13.8 && uv venv /opt/paceline
ENV VIRTUAL_ENV=/opt/paceline UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source

# Paceline apart from its dependencies, so that a change to the code makes one small layer.
FROM tools AS application
COPY . .
# The package treats its kernels as optional. An image must not.
RUN uv pip install --no-deps . && ls /opt/paceline/lib/python3*/site-packages/paceline_engine/_native*.so

FROM tools AS gateway-packages
COPY gateway/requirements.txt ./
RUN uv pip install --no-deps --requirements requirements.txt && uv pip check

FROM tools AS cpu-packages
COPY pyproject.toml constraints.txt ./
RUN uv pip install --requirements pyproject.toml --extra tracing --constraints constraints.txt --torch-backend cpu

# torch's default build brings Triton and the CUDA libraries, and the container runtime brings the driver.
FROM tools AS cuda-packages
COPY pyproject.toml constraints.txt ./
RUN uv pip install --requirements pyproject.toml --extra tracing --constraints constraints.txt

FROM base AS runtime
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp paceline \
    && install --directory --owner paceline --group paceline /models
ENV PATH=/opt/paceline/bin:$PATH HF_HOME=/models PACELINE_HOST=0.0.0.0
USER 10001:10001
ENTRYPOINT ["paceline"]

FROM runtime AS gateway
COPY --from=gateway-packages /opt/paceline /opt/paceline
COPY --from=application /opt/paceline /opt/paceline
EXPOSE 8000 50051 9101
CMD ["gateway"]

# As `runtime`, but with a C compiler: Triton builds each kernel's launcher at run time, in /tmp/.triton.
FROM compiler AS model-cuda
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp paceline \
    && install --directory --owner paceline --group paceline /models
ENV PATH=/opt/paceline/bin:$PATH HF_HOME=/models PACELINE_HOST=0.0.0.0
USER 10001:10001
ENTRYPOINT ["paceline"]
COPY --from=cuda-packages /opt/paceline /opt/paceline
COPY --from=application /opt/paceline /opt/paceline
# Some managed clusters mount the driver there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Keeps torch itself off Triton, so that the reference backend works even where Triton cannot compile.
ENV TORCH_DISABLE_NATIVE_JIT=1
CMD ["up"]

FROM runtime AS model-cpu
COPY --from=cpu-packages /opt/paceline /opt/paceline
COPY --from=application /opt/paceline /opt/paceline
CMD ["up"]
