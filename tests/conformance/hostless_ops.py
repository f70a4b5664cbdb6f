"""Fails if Intel's compiler refuses an exported model's integers and choices, or rounds an integer constant."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_npu
from conformance.compiled_programs import options_of
from conformance.meaning import in_a_scratch_folder
from hostless_programs import PROGRAMS
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.config import Options
from jax_npu.runtime.device import worker

WIDE = 2**30 + 12345  # Neither f16 nor f32 has it.
# Each must get another blob if n grows by one.
WITH_A_CONSTANT = {
    "add": lambda a, n: (a - n).astype(jnp.float32) > 0,
    "clip": lambda a, n: jnp.clip(a, 0, n % 2**20 + 2**17),
    "compare": lambda a, n: a < n,
    "divide": lambda a, n: a // n,
    "hash": lambda a, n: a - a * n + a[::-1] * n,
    "maximum": lambda a, n: jnp.maximum(a, n),
    "pad": lambda a, n: lax.pad(a, n, [(0, 0, 0), (1, 0, 0)]),
    "phase": lambda a, n: ((a * n) >> 24).astype(jnp.float32),
    "counts": lambda a, n: a.at[0, a[1, :4]].add(n),
    "select": lambda a, n: jnp.where(a > 0, a, n),
}


def blob_of(model, platform):
    ov.save_model(model, "model.xml")
    worker.compile_blob(Path("model.xml"), Path("model.blob"), worker.offline_properties(platform, Options()))
    return Path("model.blob").read_bytes()


def models_of(name):
    if name in PROGRAMS:
        return [jax_npu.to_openvino(PROGRAMS[name].fn, None, *PROGRAMS[name].examples)]
    ids = np.full((2, 1024), WIDE, np.int32)
    return [jax_npu.to_openvino(_bound(WITH_A_CONSTANT[name], n), None, ids) for n in (WIDE, WIDE + 1)]


def _bound(fn, n):
    return lambda a: fn(a, n)


def main():
    options, failed = options_of(__doc__), set()
    chosen = [name for name in (*PROGRAMS, *WITH_A_CONSTANT) if any(word in name for word in options.words)]
    with in_a_scratch_folder():
        for name in chosen:
            models = models_of(name)
            for platform in options.platforms:
                try:
                    is_lost = len({blob_of(model, platform) for model in models}) < len(models)
                    fault = "its constant is rounded" if is_lost else None
                except worker.CompilerError as error:
                    fault = str(error)
                if fault:
                    failed.add(name)
                    print(f"{name} on {platform}: {fault}", flush=True)
    print(f"Intel's compiler takes {len(chosen) - len(failed)} of {len(chosen)} programs as they are.")
    sys.exit(bool(failed) or not chosen)


if __name__ == "__main__":
    main()
