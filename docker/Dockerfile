# One image for the driver and the executors. From the top of the checkout:
#   docker build -f docker/Dockerfile -t medspark .
#   docker build -f docker/Dockerfile -t medspark:gpu --build-arg VARIANT=gpu .
ARG VARIANT=cpu

FROM ubuntu:24.04 AS cpu
ENV PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu

# Horovod's NCCL build needs the whole toolkit, of the CUDA release that torch was built for.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04 AS gpu
ENV HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_CUDA_HOME=/usr/local/cuda

FROM ${VARIANT}
COPY --from=python:3.14-slim-bookworm /usr/local /usr/local
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates cmake g++ libffi8 libsqlite3-0 make openjdk-17-jre-headless procps tini \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/medspark
COPY . .
RUN export PIP_NO_CACHE_DIR=1 \
 && scripts/install.sh python3 /opt/venv ".[encoders]" \
 && scripts/install-horovod.sh /opt/venv/bin/python \
 && ln -s "$(/opt/venv/bin/python -c 'import pyspark; print(pyspark.__path__[0])')" /opt/spark \
 && useradd --uid 185 --create-home spark \
 && ln -s /opt/medspark/conf/spark/find-gpus.sh /home/spark/
ENV PATH=/opt/venv/bin:$PATH SPARK_HOME=/opt/spark PYSPARK_PYTHON=/opt/venv/bin/python NUMBA_CACHE_DIR=/tmp/numba
USER 185
WORKDIR /home/spark
ENTRYPOINT ["tini", "--", "/opt/medspark/docker/entrypoint.sh"]
CMD ["medspark", "--help"]
