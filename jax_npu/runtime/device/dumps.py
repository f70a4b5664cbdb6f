"""Writes each region into JAX_NPU_DUMP_DIR."""

import json
import shutil
from pathlib import Path

from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.plan.region import Region
from jax_npu.runtime.device import cache

_LONGEST_NAME = 160  # Bytes. Most file systems limit a whole name to 255.


def dump(folder: Path, xml: Path, program_name: str, region: Region, properties: dict[str, str]) -> None:
    """Copies the model to the dump folder, with the settings for Intel's compiler and the device graph as text."""
    name = f"{program_name}_{region.name}".encode()[-_LONGEST_NAME:].decode(errors="ignore")
    name += "_" + cache.key_of(xml, xml.with_suffix(".bin"))[:8]
    settings = {"platform": region.target.platform, "properties": properties}
    texts = {".json": [json.dumps(settings, indent=2)], ".txt": printed(region.outputs), ".passes.txt": region.history}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in (".xml", ".bin"):
            shutil.copyfile(xml.with_suffix(suffix), folder / f"{name}{suffix}")
        for suffix, lines in texts.items():
            if lines:
                (folder / f"{name}{suffix}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise RuntimeError(f"cannot write to JAX_NPU_DUMP_DIR: {error}") from error
