#!/usr/bin/env bash
# Prints a folder that holds level_zero/ze_api.h: the system's, or else that of Debian's libze-dev, unpacked in build/.
# The package is not installed, because it would bring a Level Zero loader that OpenVINO then finds.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$PWD/build/level-zero
if [[ -e /usr/include/level_zero/ze_api.h ]]; then
  echo /usr/include
  exit
elif [[ ! -e $folder/usr/include/level_zero/ze_api.h ]]; then
  download() { (cd "$folder" && apt-get -qq download libze-dev && dpkg --extract libze-dev_*.deb .) >&2; }
  mkdir -p "$folder"
  # With no package, apt_install.sh only refreshes apt's lists.
  download 2>/dev/null || { tools/apt_install.sh >&2 && download; } || {
    echo "The stand-in driver needs Level Zero's headers: install libze-dev, or your system's equivalent" >&2
    exit 1
  }
fi
echo "$folder/usr/include"
