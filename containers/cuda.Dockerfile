# For NVIDIA GPUs, with InfiniBand or EFA. torch's wheels hold the CUDA libraries and Triton its own
# assembler, so the base needs no toolkit. `snakemake image` supplies the context: see docs/images.md.
ARG CUDA_VERSION=13.0.2
ARG UBUNTU_VERSION=24.04
ARG BASE_IMAGE=docker.io/nvidia/cuda:${CUDA_VERSION}-base-ubuntu${UBUNTU_VERSION}
# Only /opt/nccl-tests/build is taken from this image. NCCL and EFA below match its tag.
ARG NCCL_TESTS_IMAGE=public.ecr.aws/hpc-cloud/nccl-tests:cuda13.0.2-efa1.48.0-ofiv1.19.0-ncclv2.30.4-1-testsv2.18.3

FROM ${NCCL_TESTS_IMAGE} AS nccl-tests

FROM ${BASE_IMAGE}

# An empty version is the one in envs/main.txt. PyPI's torch 2.11.0 is built for CUDA 13.0.
ARG TORCH_VERSION=2.11.0
ARG TRANSFORMERS_VERSION=5.17.0
ARG PEFT_VERSION=0.22.0
ARG HUGGINGFACE_HUB_VERSION=1.33.0
ARG TORCH_INDEX_URL=
ARG TRACKERS=yes
# Empty keeps the NCCL that torch asks for.
ARG NCCL_VERSION=2.30.4
# Empty leaves GDRCopy out.
ARG GDRCOPY_VERSION=2.5.1
ARG EFA=no
# This installer brings libfabric and aws-ofi-nccl 1.19.0.
ARG EFA_VERSION=1.48.0

ENV PATH=/opt/venv/bin:/opt/nccl-tests:/opt/amazon/efa/bin:/opt/amazon/openmpi/bin:${PATH} \
    LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:/opt/amazon/openmpi/lib:/opt/nccl/lib:/usr/local/cuda/lib64:/usr/local/nvidia/lib64 \
    LANG=C.UTF-8

COPY --from=nccl-tests /opt/nccl-tests/build/*_perf /opt/nccl-tests/

RUN --mount=type=bind,target=/context bash /context/containers/install-python.sh \
    && bash /context/containers/install-nccl.sh

CMD ["/bin/bash"]
