import ast
import re
from pathlib import Path

import pytest

import jax_npu
from jax_npu.jax_bridge import TESTED_VERSIONS
from support import run_python

PACKAGE = Path(jax_npu.__file__).parent
SOURCES = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
OWN_ATTRIBUTES = set(re.findall(r"self\.(_\w+)", "".join(SOURCES.values()))) | {"_replace"}  # And a NamedTuple's.


def private_names(source):
    """Imports from JAX's insides, and private attributes of anything but the package's own objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
            yield from (name for name in names if re.match(r"jaxlib\.|jax\b.*\._", name))
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr) and node.attr not in OWN_ATTRIBUTES:
            yield from {ast.unparse(node)} - {"os._exit"}


def test_private_names_are_in_the_bridge_alone():
    users = {path.parent.name for path, source in SOURCES.items() if any(private_names(source))}
    assert users == {"jax_bridge"}


@pytest.mark.parametrize(
    "removal",
    [
        "del jax._src.xla_bridge.make_pjrt_c_api_client",
        "del jax._src.lib.xla_client.register_custom_call_target",
        "del jax._src.interpreters.mlir.LoweringRuleContext.replace",
        "sys.modules['jax._src.lax.control_flow.conditionals'] = None; del jax._src.lax.control_flow.conditionals",
    ],
)
def test_a_name_that_is_gone_is_a_clear_error_that_spares_the_cpu(removal):
    result = run_python(f"import sys, jax; {removal}; print(jax.numpy.ones(2).sum()); jax.devices('npu')")
    assert result.stdout == "2.0\n"
    assert f"it supports {TESTED_VERSIONS}" in result.stderr.splitlines()[-1]
