#!/usr/bin/env bash
# Build Horovod against the torch that PYTHON has, and install it there.
# Usage: scripts/install-horovod.sh PYTHON
# The wheel is cached by Python version, torch version, architecture and GPU operations.
# For NCCL between GPUs, set HOROVOD_GPU_OPERATIONS=NCCL; that needs NCCL, and the CUDA toolkit in
# HOROVOD_CUDA_HOME, CUDA_HOME or /usr/local/cuda. Otherwise the build needs no CUDA, whichever torch is there.
# HOROVOD_OPTIMISE=-O0 builds it faster, and well enough for tests.
set -euo pipefail
python=$1
version=0.28.1
key=$("$python" -c 'import platform, sys, importlib.metadata as m
print(sys.implementation.cache_tag, m.version("torch"), platform.machine(), sep="-")')
cache=${XDG_CACHE_HOME:-$HOME/.cache}/medspark/horovod-$version-patched-$key${HOROVOD_OPTIMISE:-}${HOROVOD_GPU_OPERATIONS:+-$HOROVOD_GPU_OPERATIONS}

if ! compgen -G "$cache/horovod-*.whl" >/dev/null; then
  for tool in cmake "${CXX:-c++}"; do
    command -v "$tool" >/dev/null || {
      echo "Horovod's build needs $tool: install it (Debian, Ubuntu: apt install cmake g++)." >&2
      exit 2
    }
  done
  echo "Building Horovod $version, once (about five minutes)." >&2
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  # Horovod's CMake asks for C++14 and torch's headers need C++20. The last -std wins.
  # Leaving out the debugging information shortens the build.
  compiler=$(command -v "${CXX:-c++}")
  printf '#!/bin/sh\nexec "%s" "$@" -std=c++20 -g0 %s\n' "$compiler" "${HOROVOD_OPTIMISE:-}" >"$work/c++"
  chmod +x "$work/c++"
  "$python" -m pip download -q --no-build-isolation --no-deps --no-binary horovod -d "$work" "horovod==$version"
  tar -xzf "$work/horovod-$version.tar.gz" -C "$work"
  # Horovod's data connections ignore the interface that they are given, and listen wherever the
  # host's name resolves: on many machines loopback, which no other host can reach.
  context=$work/horovod-$version/horovod/common/gloo/gloo_context.cc
  sed -i.before '/^void GlooContext::InitializeForProcessSet/,/^}/s/iface = gloo_iface_/iface = global_context.gloo_iface_/' "$context"
  grep -q 'global_context.gloo_iface_' "$context"
  # nvcc compiles the kernels as C++11, and cannot parse the headers as the wrapper would preprocess them.
  sed -i.before "s|^set(CMAKE_CUDA_HOST_COMPILER .*|set(CMAKE_CUDA_HOST_COMPILER \"$compiler\")|" \
    "$work/horovod-$version/CMakeLists.txt"
  if [ -n "${HOROVOD_GPU_OPERATIONS:-}" ]; then
    # Horovod reads the first, and torch the second.
    export HOROVOD_CUDA_HOME=${HOROVOD_CUDA_HOME:-${CUDA_HOME:-/usr/local/cuda}}
    export CUDA_HOME=$HOROVOD_CUDA_HOME
  else
    # Beside a CUDA build of torch, Horovod would build for any toolkit that torch guesses at, whole or not.
    sed -i.before 's/torch.version.cuda is not None/False/' "$work/horovod-$version/cmake/Modules/FindPytorch.cmake"
  fi
  # CMake 4 refuses the old CMake versions that Horovod's copy of Gloo asks for, unless it is given a minimum.
  CMAKE_POLICY_VERSION_MINIMUM=3.5 CXX=$work/c++ MAKEFLAGS=-j$(getconf _NPROCESSORS_ONLN) \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
    HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
    "$python" -m pip wheel -q --no-build-isolation --no-deps --no-cache-dir -w "$work" "$work/horovod-$version"
  mkdir -p "$cache"
  mv "$work"/horovod-*.whl "$cache/"
fi
"$python" -m pip install -q --force-reinstall --no-deps "$cache"/horovod-*.whl
"$python" -m pip install -q cloudpickle psutil pyyaml packaging cffi
