# From the repository's root: docker build --file deploy/Dockerfile --tag damacy .
# CUDA's libraries come as wheels, and the driver from the host, so no CUDA base image is needed.
FROM python:3.12 AS wheel
COPY pyproject.toml setup.py README.md /source/
COPY agent /source/agent
COPY plugins /source/plugins
COPY damacy /source/damacy
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim

# For a CUDA 12 driver, give EXTRA=cu12 and a TORCH_INDEX with a CUDA 12 build of torch.
ARG EXTRA=cu13
ARG TORCH_INDEX=

# EXTRA does not choose torch's build, and the default one needs a CUDA 13 driver.
RUN if [ -n "$TORCH_INDEX" ]; then \
      pip install --no-cache-dir --index-url "$TORCH_INDEX" torch; \
    elif [ "$EXTRA" = cu12 ]; then \
      echo "With EXTRA=cu12, also give TORCH_INDEX; see deploy/README.md." >&2 && exit 1; \
    fi

COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[${EXTRA}]"

RUN useradd --create-home --uid 1000 damacy
USER 1000
WORKDIR /home/damacy

ENV CUFILE_ENV_PATH_JSON=/etc/cufile.json \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
ARG GPUS="sm_80 sm_90"
RUN echo "$GPUS" | xargs damacy precompile

COPY deploy/cufile.json /etc/cufile.json
COPY deploy/rank.py deploy/write_example.py ./
CMD ["damacy", "doctor"]
