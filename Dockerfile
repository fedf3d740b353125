# torch's Linux wheels bring their own CUDA libraries, so the host needs only NVIDIA's driver and
# container toolkit:  docker run --gpus all --ipc host -v freetf:/home/freetf freetf train
# For another build of torch than the default, such as one for an older driver, give the index that
# PyTorch's install page lists for that CUDA version:  docker build --build-arg TORCH_INDEX_URL=URL -t freetf .
FROM python:3.12-slim-bookworm

# torch.compile builds its kernels with a C++ compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 freetf

WORKDIR /opt/freetf
COPY constraints.txt ./
ARG TORCH_INDEX_URL
# That index may lack the pinned versions of torch's dependencies, which the next step brings.
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$(grep '^torch==' constraints.txt)"

COPY pyproject.toml README.md ./
COPY freetf freetf
COPY conf conf
RUN pip install --no-cache-dir --constraint constraints.txt '.[tasks]'

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/freetf
ENTRYPOINT ["freetf"]
CMD ["train"]
