# torch's Linux wheels bring their own CUDA libraries, so the host needs only NVIDIA's driver and
# container toolkit:  docker run --gpus all --ipc host -v freetf:/home/freetf freetf train
FROM python:3.12-slim-bookworm

# torch.compile builds its kernels with a C++ compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 freetf

WORKDIR /opt/freetf
COPY pyproject.toml constraints.txt README.md ./
COPY freetf freetf
COPY conf conf
RUN pip install --no-cache-dir --constraint constraints.txt .

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/freetf
ENTRYPOINT ["freetf"]
CMD ["train"]
