"""Prints the installed JAX and OpenVINO, and where that JAX's tests are, as outputs of a GitHub Actions step."""

from importlib.metadata import version

print("versions=" + ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "openvino")))
print("jax_ref=" + ("main" if ".dev" in version("jax") else f"jax-v{version('jax')}"))
