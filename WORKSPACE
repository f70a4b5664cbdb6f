workspace(name = "jax_npu")

load("//:tools/build_requirements.bzl", "build_requirements")

build_requirements(
    name = "build_requirements",
    pyproject = "//:pyproject.toml",
)
