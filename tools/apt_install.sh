#!/usr/bin/env bash
# Installs Debian packages if that needs no password, and otherwise says how to. Usage: apt_install.sh PACKAGE...
set -euo pipefail

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
((EUID == 0)) || apt=(sudo -n "${apt[@]}")
if ! { "${apt[@]}" update && "${apt[@]}" install -y --no-install-recommends "$@"; }; then
  echo "Cannot install $*; run 'sudo apt-get install $*', or your system's equivalent" >&2
  exit 1
fi
