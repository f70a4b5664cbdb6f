"""Fetches the wheels that pyproject.toml builds with, so that Bazel and CMake compile against the same headers."""

_READ_REQUIREMENTS = """
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["build-system"]["requires"], sep="\\n")
"""

_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(
    name = "xla",
    hdrs = glob(["wheels/jaxlib/include/xla/ffi/**/*.h", "wheels/xla_plugins/xla_cpu_pjrt/include/*.h"]),
    includes = ["wheels/jaxlib/include", "wheels/xla_plugins/xla_cpu_pjrt/include"],
)

cc_library(
    name = "openvino",
    hdrs = glob(["wheels/openvino/include/openvino/c/**/*.h"]),
    includes = ["wheels/openvino/include"],
)

cc_library(
    name = "nanobind",
    srcs = ["wheels/nanobind/src/nb_combined.cpp"],
    copts = ["-std=c++17", "-fno-strict-aliasing", "-fvisibility=hidden", "-w"],
    includes = ["python", "wheels/nanobind/ext/robin_map/include", "wheels/nanobind/include"],
    local_defines = ["NB_BUILD"],
    textual_hdrs = glob(["python/**/*.h", "wheels/nanobind/**/*.h", "wheels/nanobind/src/*.cpp"]),
)
"""

def _python(ctx, *arguments):
    python = ctx.os.environ.get("PYTHON", "python3")
    result = ctx.execute([python] + list(arguments))
    if result.return_code:
        fail("%s failed; set PYTHON to Python 3.11 or later, with pip:\n%s" % (python, result.stderr))
    return result.stdout.strip()

def _fetch(ctx):
    requirements = _python(ctx, "-c", _READ_REQUIREMENTS, ctx.path(ctx.attr.pyproject)).splitlines()
    _python(ctx, "-m", "pip", "install", "--no-deps", "--no-compile", "--target=wheels", *requirements)
    ctx.symlink(_python(ctx, "-c", "import sysconfig; print(sysconfig.get_path('include'))"), "python")
    ctx.file("BUILD.bazel", _BUILD)

build_requirements = repository_rule(
    implementation = _fetch,
    attrs = {"pyproject": attr.label(mandatory = True)},
    environ = ["PYTHON"],
)
