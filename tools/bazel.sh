#!/usr/bin/env bash
# Usage: tools/bazel.sh build|test ARGUMENTS...
#
# Runs conda-forge's Bazel without letting it download anything, so that a machine needs only conda-forge and PyPI.
# Without micromamba it runs the bazel on PATH, which fetches its own rules. JAX_NPU_TOOLS moves the installation.
set -euo pipefail

version=7.7.1
root=$(realpath -m "${JAX_NPU_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/jax-npu-tools}/bazel-$version")
command=${1:?usage: tools/bazel.sh build|test ARGUMENTS...}
shift

# Usage: stand_in REPOSITORY FILE RULE...
# Bazel's built-in packages load rules from repositories that it would download, but Bazel 7 has them natively too.
stand_in() {
  local rule file=$root/$1/$2
  mkdir -p "${file%/*}"
  touch "$root/$1/WORKSPACE" "${file%/*}/BUILD"
  for rule in "${@:3}"; do
    printf 'def %s(**kwargs):\n    native.%s(**kwargs)\n' "$rule" "$rule"
  done >"$file"
  overrides+=("--override_repository=$1=$root/$1")
}

if [[ ! -e $root/installed ]]; then
  if ! command -v micromamba >/dev/null; then
    command -v bazel >/dev/null && USE_BAZEL_VERSION=$version exec bazel "$command" "$@"
    echo "Cannot run Bazel: install Bazelisk (as 'bazel') or Bazel 7, or micromamba to fetch it with" >&2
    exit 1
  fi
  echo "Installing Bazel $version in $root" >&2
  micromamba create --quiet --yes --prefix "$root/conda" --override-channels --channel conda-forge "bazel=$version"
  touch "$root/installed"
fi

overrides=()
stand_in rules_cc cc/defs.bzl cc_binary cc_import cc_library cc_test cc_toolchain cc_toolchain_suite
stand_in rules_python python/defs.bzl py_binary py_library py_test
stand_in bazel_skylib bzl_library.bzl
echo 'def bzl_library(**kwargs): pass' >"$root/bazel_skylib/bzl_library.bzl" # only serves documentation tools

# --batch leaves no server behind. Bazel's own helpers link to conda-forge's libraries.
JAVA_HOME=$root/conda/lib/jvm exec "$root/conda/bin/bazel" --batch "$command" \
  --experimental_repository_disable_download "${overrides[@]}" --action_env=LD_LIBRARY_PATH="$root/conda/lib" "$@"
