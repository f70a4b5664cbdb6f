"""Imports OpenVINO so that it sends no telemetry. Only the worker, in its own process, imports it otherwise."""

import os
import sys

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

# Older telemetry packages ignore that variable. The sender is the model converter, which OpenVINO imports if it can.
_CONVERTER = "openvino.tools.ovc"
_is_first = "openvino" not in sys.modules
if _is_first:
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
try:
    import openvino as ov
    import openvino.opset1
    import openvino.opset13 as opset
    import openvino.opset15
finally:
    if _is_first:
        del sys.modules[_CONVERTER]


def _import_converter_on_use(name: str) -> object:
    """Imports the model converter on first use, since the user's own code may want `openvino.convert_model`."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    from openvino.tools.ovc import convert_model

    return convert_model


if _is_first and not hasattr(ov, "__getattr__"):
    ov.__getattr__ = _import_converter_on_use

__all__ = ["opset", "ov"]
