"""Builds the stand-in against this Python's OpenVINO. Usage: python build.py LEVEL_ZERO_INCLUDE_FOLDER FOLDER"""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

headers, folder = map(Path, sys.argv[1:])
openvino = Path(metadata.distribution("openvino").locate_file("openvino"))
sources = sorted(Path(__file__).parent.glob("*.cc"))

# The plugin drops a loader that lacks a function that it names, even one that it never calls.
named = re.findall(rb"\0(zel?[A-Z]\w+)(?=\0)", (openvino / "libs/libopenvino_intel_npu_plugin.so").read_bytes())
defined = re.findall(rb"^ze_result_t (ze\w+)\(", b"".join(map(Path.read_bytes, sources)), re.MULTILINE)
unsupported = [f"-Wl,--defsym={name.decode()}=stand_in_unsupported" for name in sorted({*named} - {*defined})]

folder.mkdir(parents=True, exist_ok=True)
options = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
options += ["-isystem", headers, "-isystem", openvino / "include", "-o", folder / "libze_loader.so.1"]
options += ["-Wl,-soname,libze_loader.so.1", "-Wl,-z,nodelete", f"-Wl,-rpath,{openvino / 'libs'}"]
(library,) = openvino.glob("libs/libopenvino_c.so*")
subprocess.run([os.environ.get("CXX", "g++"), *options, *sources, library, *unsupported], check=True)
