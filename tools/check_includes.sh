#!/usr/bin/env bash
# Checks that each C++ file includes what it uses, and compiles against libc++. MSVC's library brings in other headers
# than GCC's does, and cannot run here. Usage: BIN=A_VIRTUAL_ENVIRONMENTS_BIN check_includes.sh FILE...
set -euo pipefail
cd "$(dirname "$0")/.."

wheels=build/includes
if [[ ! $wheels/complete -nt pyproject.toml ]]; then
  "$BIN/python" -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
    <pyproject.toml | "$BIN/python" -m pip install --quiet --upgrade --no-deps --no-compile --target $wheels -r /dev/stdin
  touch $wheels/complete
fi
libcxx() { ls -d /usr/lib/llvm-*/include/c++/v1 2>/dev/null | tail -n 1; }
[[ $(libcxx) ]] || tools/apt_install.sh libc++-dev

flags=(-x c++ -std=c++17 -nostdinc++ -isystem "$(libcxx)")
for folder in jaxlib/include xla_plugins/xla_cpu_pjrt/include nanobind/include openvino/include; do
  flags+=(-isystem $wheels/$folder)
done
flags+=(-isystem "$("$BIN/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')")
printf '%s\n' "$@" | xargs -P 2 -I{} "$BIN/clang-tidy" --quiet {} -- "${flags[@]}"
