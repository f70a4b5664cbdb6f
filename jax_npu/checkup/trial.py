"""Tries JAX, OpenVINO and a small program. It is a process of its own, since a broken library may crash or hang.

It prints a line for each step that it passes, and the error of the first that it does not.
"""

from collections.abc import Iterator

from jax_npu.checkup.forcing import forced, last_warning, one_line

PASSED, FAILED = "jax-npu passed: ", "jax-npu failed: "


def _steps() -> Iterator[str]:
    import jax
    import jaxlib
    import numpy as np

    yield f"{jax.__version__}, with jaxlib {jaxlib.__version__}"

    from jax_npu.compiler.emit.openvino_import import ov

    yield ov.get_version()

    npu = jax.devices("npu")[0]
    yield npu.device_kind

    from jax_npu import stats
    from jax_npu.runtime.device.opening import current_device

    with forced():
        device = current_device()
    yield device.name

    with forced() as warnings:
        x = jax.device_put(np.ones((16, 16), np.float32), npu)
        y = np.asarray(jax.jit(lambda x: x @ x)(x))
    if not np.allclose(y, 16, rtol=0.02):
        raise RuntimeError("the device's result is wrong")
    yield "" if stats()["device_flops"] else last_warning(warnings)


def main() -> None:
    try:
        for detail in _steps():
            print(f"\n{PASSED}{' '.join(detail.split())}", flush=True)
    except Exception as error:
        print(f"\n{FAILED}{one_line(error)}", flush=True)


if __name__ == "__main__":
    main()
