"""Spares the tests work that JAX and XLA would repeat. Tests that start a new Python run without any of this."""

import functools
import threading

import jax
from jax._src.interpreters import mlir
from jax._src.lib import _jax

KEPT_EXECUTABLES = 200
LARGEST_CONSTANT = 4096  # Elements. A module with a larger one is not worth printing, or keeping.
_executables = {}


def reuse_host_executables(monkeypatch):
    """Has XLA:CPU compile equal modules once, even across `jax.clear_caches()`. None of our options bears on them."""
    compile_and_load = _jax.Client.compile_and_load

    def once(client, module, executable_devices, compile_options, host_callbacks=()):
        def afresh():
            callbacks = [host_callbacks] if host_callbacks else []  # Only some of its overloads take them.
            return compile_and_load(client, module, executable_devices, compile_options, *callbacks)

        if client.platform != "cpu" or host_callbacks:
            return afresh()
        if "__elided__" in (text := module.operation.get_asm(large_elements_limit=LARGEST_CONSTANT)):
            return afresh()
        key = client, text, executable_devices, compile_options.SerializeAsString()
        _executables[key] = executable = _executables.pop(key, None) or afresh()  # The last used comes last.
        for old in list(_executables)[:-KEPT_EXECUTABLES]:
            _executables.pop(old, None)
        return executable

    monkeypatch.setattr(_jax.Client, "compile_and_load", once)


def reuse_lowering_contexts(monkeypatch):
    """JAX 0.10 spends 3 ms on a new MLIR context for each function that it lowers. Later releases reuse theirs."""
    initialise, context_of = mlir.ModuleContext.__init__, functools.cache(lambda thread: mlir.make_ir_context())

    def in_the_threads_context(self, *, context=None, **fields):
        initialise(self, context=context or context_of(threading.get_ident()), **fields)

    if jax.__version_info__ < (0, 11):
        monkeypatch.setattr(mlir.ModuleContext, "__init__", in_the_threads_context)
