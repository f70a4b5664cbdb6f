"""Runs the recipes of docs/libraries.md as they are written there."""

import re
from pathlib import Path
from types import SimpleNamespace

from support import PORT_BYTES, counting

_PAGE = (Path(__file__).parents[1] / "docs" / "libraries.md").read_text(encoding="utf-8")
_INTRODUCTION, *_SECTIONS = _PAGE.split("\n## ")
RECIPES = {section.partition("\n")[0]: section for section in _SECTIONS if "```python" in section}


def run(title, device="npu"):
    """Returns the names that the recipe defines."""
    code = "".join(re.findall(r"```python\n(.*?)```", _INTRODUCTION + RECIPES[title], re.DOTALL))
    exec(code.replace('"npu"', repr(device)), names := {})
    return SimpleNamespace(**names)


def in_one_launch(predict, caplog):
    """Asserts that a second call is one launch that compiles nothing and copies no weight. Returns its result."""
    with counting() as first:
        predict()
    with counting() as later:
        result = predict()
    assert (first["device_compiles"], later["device_compiles"], later["region_calls"]) == (1, 0, 1)
    assert later["bytes_copied"] < PORT_BYTES * 2 * 64 * 1024
    assert not [message for message in caplog.messages if "jax-npu" in message]
    return result
