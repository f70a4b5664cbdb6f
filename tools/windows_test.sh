#!/usr/bin/env bash
# Cross-compiles the Windows wheel with MinGW, installs it under Wine, and runs tests/windows/smoke.py there.
#
# Arguments go to pytest. Needs what setup_npu_compiler.sh needs, and only reads that script's installation.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
cxx=x86_64-w64-mingw32-g++-posix # The other flavour has no std::thread.
work=$PWD/build/windows

command -v $cxx >/dev/null || tools/apt_install.sh g++-mingw-w64-x86-64-posix

wrapper=$(tools/setup_npu_compiler.sh)
prefix=$(dirname "$wrapper")/windows
# Through pipes, because it cannot start on a file.
windows_python() { "$wrapper" "$@" </dev/null 2>&1 | cat; }
version=$(windows_python -c 'import sys; print(*sys.version_info[:2], sep="", end="")')

rm -rf "$work/dist"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work/dist" . \
  -C build-dir="$work/cmake" -C wheel.tags="cp$version-cp$version-win_amd64" \
  -C cmake.define.CMAKE_SYSTEM_NAME=Windows -C cmake.define.CMAKE_CXX_COMPILER=$cxx \
  -C cmake.define.Python_INCLUDE_DIR="$prefix/include" \
  -C cmake.define.Python_LIBRARY="$prefix/libs/python$version.lib" \
  -C cmake.define.SKBUILD_SOABI="cp$version-win_amd64" \
  -C cmake.define.NB_SUFFIX=".cp$version-win_amd64.pyd" -C cmake.define.NB_SUFFIX_S=.pyd

# OpenVINO comes with the wrapper. This pip judges markers as Linux, so it would leave out pytest's colorama.
packages=$work/packages-$version
if [[ ! $packages/complete -nt pyproject.toml ]]; then
  "$python" -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    <pyproject.toml | grep -v ^openvino >"$work/requirements.txt"
  "$python" -m pip install --quiet --upgrade --target "$packages" --no-compile --no-warn-conflicts \
    --platform win_amd64 --python-version "$version" --only-binary=:all: -r "$work/requirements.txt" colorama pip pytest
  touch "$packages/complete"
fi

# `python -m` imports from the current folder: here that is the installed wheel, and not the checkout.
smoke=$PWD/tests/windows/smoke.py
cd "$packages"
windows_python -m pip install --quiet --no-index --no-deps --no-compile -U --target . "Z:$(echo "$work"/dist/*.whl)"
windows_python -m pytest -p no:cacheprovider "Z:$smoke" "$@"
