#!/usr/bin/env bash
# Sets up Intel's NPU compiler on Linux without an NPU, and prints the path of a `python` that can use it.
#
# Only OpenVINO's Windows wheel holds the compiler, so this installs Windows Python and that wheel under Wine.
# Needs micromamba and pip (set PYTHON to choose whose). Safe to run again; JAX_NPU_TOOLS moves the installation.
# An argument names another release of OpenVINO, which gets an installation of its own.
set -euo pipefail

# Pinned, because latency estimates differ between releases of the compiler.
pinned=2026.5.1
openvino_version=${1:-$pinned}
python_version=3.12

root=$(realpath -m "${JAX_NPU_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/jax-npu-tools}/npu-compiler")
[[ $openvino_version == "$pinned" ]] || root+=-$openvino_version
host_python=${PYTHON:-python3}

fail() {
  echo "Cannot set up Intel's NPU compiler: $1" >&2
  exit 1
}

# Usage: step DESCRIPTION COMMAND...
# The log is written through a pipe for the sake of Windows Python; the lock is closed so that no daemon keeps it.
step() {
  echo "NPU compiler: $1" >&2
  "${@:2}" </dev/null 2>&1 9>&- | cat >>"$root/setup.log" || fail "$1 failed; see $root/setup.log"
}

has() { command -v "$1" >/dev/null; }

install_wine() {
  echo "NPU compiler: installing Wine" >&2
  "$(dirname "$0")/apt_install.sh" wine wine64 </dev/null >>"$root/setup.log" 9>&- || fail "wine is missing"
}

wrapper() {
  cat <<WRAPPER
#!/bin/sh
# Windows Python $python_version with OpenVINO $openvino_version, under Wine. Written by setup_npu_compiler.sh.
WRAPPER
  cat <<'WRAPPER'
# It cannot start if a standard stream is a regular file: give it pipes, a terminal or /dev/null.
root=$(dirname "$(readlink -f "$0")")
export WINEPREFIX="$root/wine" WINEDEBUG=-all
# Prefer Microsoft's C runtime to Wine's. No debugger, .NET or browser: each would wait on a dialog.
export WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe,mscoree,mshtml=d'
export PYTHONPATH="Z:$root/packages" PYTHONUTF8=1 OPENVINO_TELEMETRY_OPTOUT=1
unset PYTHONHOME
exec wine "$root/windows/python.exe" "$@"
WRAPPER
}

install_compiler() {
  [[ $(uname -sm) == "Linux x86_64" ]] || fail "it needs x86-64 Linux, not $(uname -sm)"
  has micromamba || fail "micromamba is missing; it is needed to fetch conda-forge's Python for Windows"
  "$host_python" -m pip --version >/dev/null 2>&1 || fail "$host_python has no pip; set PYTHON to one that has"
  rm -rf "$root"/{python,windows,packages,wine,setup.log}
  has wine || install_wine

  step "installing Python for Windows" micromamba create --yes --prefix "$root/windows" --platform win-64 \
    --override-channels --channel conda-forge "python=$python_version"
  rm -f "$root/windows/DLLs/_wmi.pyd" # calls a function that Wine lacks
  step "installing OpenVINO for Windows" "$host_python" -m pip install --target "$root/packages" --no-compile \
    --platform win_amd64 --python-version "$python_version" --only-binary=:all: "openvino==$openvino_version" numpy

  # The wrapper gets its name last, so that its presence means a complete set-up.
  wrapper >"$root/python.new"
  chmod +x "$root/python.new"
  step "starting Wine" "$root/python.new" -c "import openvino"
  mv "$root/python.new" "$root/python"
}

mkdir -p "$root" 2>/dev/null || fail "cannot create $root"
exec 9>"$root/lock"
flock 9
if ! wrapper | cmp -s - "$root/python"; then
  install_compiler
elif ! has wine; then # a cache restored on a fresh machine
  install_wine
fi
echo "$root/python"
