name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # envs/ installs Slurm, Chromium, bubblewrap and the image tools as root on Debian.
    container:
      image: python:3.11-bookworm
      # The image and sandbox tests start containers, and the Slurm tests leave orphans to reap.
      options: --privileged --init
    env:
      # torch's CPU build spares the runner's disk several gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # envs/install-images.sh takes Apptainer from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
