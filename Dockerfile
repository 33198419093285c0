# docker build --target gpu --tag framelane:0.1.0-gpu .
# docker build --target cpu --tag framelane:0.1.0-cpu .
#
# CUDA's libraries come from wheels and the driver from the host, so both targets share a small base.

ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS source
ENV PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/framelane
COPY . /src

# EXTRAS may add `int8`, and `export` for hub models that have no ONNX file. PyTorch's CUDA packages
# conflict with CUDA 12's, so `export` gets a separate environment, where the server looks for it.
FROM source AS extras
ARG EXTRAS=tracing
RUN case "${EXTRAS}" in *export*) python -m venv /opt/framelane/export \
    && /opt/framelane/export/bin/pip install --constraint /src/constraints.txt "/src[export]";; esac
RUN echo "${EXTRAS}" | sed s/export/server/ > /src/extras

FROM extras AS build-cpu
RUN /opt/framelane/bin/pip install --constraint /src/constraints.txt "/src[server,$(cat /src/extras)]"

# GPU_EXTRA is gpu, gpu-cu13 or rtx.
FROM extras AS build-gpu
ARG GPU_EXTRA=gpu
RUN /opt/framelane/bin/pip install --constraint /src/constraints.txt "/src[${GPU_EXTRA},$(cat /src/extras)]"

# Engines, downloads and compiled kernels are stored under HOME. Only HOME and /tmp are written.
FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home framelane \
    && install --directory --owner 10001 --group 0 --mode 775 /cache
ENV PATH=/opt/framelane/bin:${PATH} HOME=/cache FRAMELANE_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8001 8002
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import os, urllib.request as r; \
r.build_opener(r.ProxyHandler({})).open( \
'http://127.0.0.1:%s/readyz' % os.getenv('FRAMELANE_METRICS_PORT', 8002))"]
ENTRYPOINT ["framelane"]
CMD ["serve"]

FROM runtime AS cpu
ENV FRAMELANE_DEVICE=cpu
COPY --from=build-cpu /opt/framelane /opt/framelane

# Without a GPU, this image exits instead of falling back to the CPU. `video` mounts NVDEC's library.
FROM runtime AS gpu
ENV FRAMELANE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
COPY --from=build-gpu /opt/framelane /opt/framelane
