"""Prints the resident memory that a warm model holds beyond native OpenVINO's, over the size of its weights.

To be fair to both, each runs in a process of its own, and:
- counts only its growth since it ran a tiny model, which leaves out imports, libraries and threads;
- holds f32 weights, and has dropped the NumPy arrays or the `ov.Model` that it was built from;
- returns freed memory to the system before it is measured.
Native OpenVINO reads its weights, as `convert_model` leaves them in memory: mapped, unread ones would not count.
"""

import dataclasses
import gc
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import psutil

import harness
import intel_route
from intel_route import ov
from jax_npu import _plugin
from workloads import WORKLOADS, OnDevice, warm_up, with_twins


def resident_bytes() -> int:
    gc.collect()
    _plugin.trim_heap()
    return psutil.Process().memory_info().rss


def growth(load: Callable[[], Callable[[], object]]) -> int:
    before = resident_bytes()
    call = load()
    for _ in range(6):
        call()
    return resident_bytes() - before


def ours(name: str) -> int:
    def load() -> OnDevice:
        placed = OnDevice(WORKLOADS[name](), npu)
        # The originals go. What a call needs is on the device.
        placed.workload = dataclasses.replace(placed.workload, params=None, inputs=(), twin=None)
        return placed

    warm_up(npu := jax.devices("npu")[0])
    return growth(load)


def native(xml: Path, inputs: tuple[np.ndarray, ...]) -> int:
    def load() -> Callable[[], object]:
        core = ov.Core()
        core.set_property({"ENABLE_MMAP": False})
        return intel_route.on_cpu(core.read_model(xml), inputs)

    square = np.ones((128, 128), np.float32)
    x = ov.opset13.parameter(square.shape, np.float32)
    tiny = intel_route.on_cpu(ov.Model([ov.opset13.matmul(x, square, False, False)], [x]), [square])
    tiny()  # kept, or OpenVINO would unload its CPU library
    return growth(load)


def main() -> None:
    names = harness.parser_of(__doc__, WORKLOADS).parse_args().workloads or WORKLOADS
    os.environ["JAX_NPU_CACHE_MB"] = "0"  # The figure must not depend on what ran before.
    rows = []
    for name, workload, twin in with_twins(names):
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(workload.params))
        with tempfile.TemporaryDirectory() as folder:
            xml = Path(folder, "model.xml")
            ov.save_model(intel_route.convert(twin.module, twin.inputs), xml, compress_to_fp16=False)
            theirs = harness.in_new_process(native, xml, twin.inputs)
        held = harness.in_new_process(ours, name)
        sizes = {"Weights": weights, "jax-npu": held, "OpenVINO CPU": theirs}
        megabytes = {f"{what}, MB": f"{size / 1e6:.0f}" for what, size in sizes.items()}
        rows.append({"Workload": name, **megabytes, "Excess over weights": f"{(held - theirs) / weights:.2f}"})
    device = jax.devices("npu")[0].device_kind
    harness.print_table(f"Resident memory of a warm model, net of imports. jax-npu ran on: {device}.", rows)


if __name__ == "__main__":
    main()
