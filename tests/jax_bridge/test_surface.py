"""What runs on JAX's CPU backend runs here, alone and beside a region."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.extend.backend import get_compile_options
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from support import assert_close, check, counting, normal, on_cpu, on_npu, on_the_host, run_python

X = normal(4, 4)
NARROW = ["int2", "uint2", "int4", "uint4", "float4_e2m1fn", "bfloat16"]
FLOAT8 = [
    f"float8_{name}" for name in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]
WIDE = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *NARROW, *FLOAT8, *WIDE, "float16", "float32", "float64", "complex64", "complex128"]


@pytest.fixture(params=["host", "region"])
def step(request):
    """Some work on a matrix. The test fails unless it ran where it was meant to."""
    with counting() as grown:
        yield (lambda x: x @ x) if request.param == "region" else (lambda x: x * x)
    assert (bool(grown["device_flops"]), grown["host_fallbacks"]) == (request.param == "region", 0)


def agrees(function, *args):
    actual = jax.jit(function)(*on_npu(args))
    assert all(x.device.platform == "npu" for x in jax.tree.leaves(actual))
    assert_close(actual, on_cpu(function, *args))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_passes_through(dtype):
    def function(x, values):
        return x @ x, values[::-1], values.astype(np.complex64).real.sum() + x[0, 0]

    values = np.array([1, 0, 1, 1, 2] if dtype != "float8_e8m0fnu" else [1, 2, 4]).astype(dtype)
    with jax.enable_x64(dtype in ("int64", "uint64", "float64", "complex128")):
        assert np.asarray(on_npu(values)).tobytes() == values.tobytes()
        for program in (function, lambda x, values: function(x, values)[1:]):
            *_, flipped, total = jax.jit(program)(*on_npu((X, values)))
            again = jax.jit(program)(on_npu(X), flipped)[-2]
            assert (again.dtype, np.asarray(again).tobytes()) == (values.dtype, values.tobytes())
            assert_close(total, on_cpu(program, X, values)[-1])


PROGRAMS = {
    "empty": lambda f, x: (f(x), x[:0] @ x, x[:, :0] @ x[:0], f(x)[:0]),
    "scalar": lambda f, x: f(x).sum(),
    "repeated results": lambda f, x: (x, y := f(x), y, 1.0),
    "grad": lambda f, x: jax.grad(lambda x: jnp.tanh(f(x)).sum())(x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, -x])),
    "scan": lambda f, x: lax.scan(lambda c, row: (jnp.tanh(f(c)) + row, c[0]), x, x),
    "while_loop": lambda f, x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(f(c[1]))), (0, x)),
    "cond": lambda f, x: lax.cond(x[0, 0] < 99, f, jnp.sin, x),
    "remat": lambda f, x: jax.grad(lambda x: jax.checkpoint(lambda x: jnp.sin(f(x)))(x).sum())(x),
    # The host keeps the last dot before a factorisation, so these have two.
    "solve": lambda f, x: jnp.linalg.solve(f(f(x)) + 9 * jnp.eye(4), x),
    "spectra": lambda f, x: (jnp.linalg.eigvalsh(f(f(x))), jnp.linalg.svdvals(x), abs(jnp.linalg.eigvals(x))),
    "fft": lambda f, x: abs(jnp.fft.rfft2(f(x))),
    "sort": lambda f, x: (jnp.sort(f(x)), jnp.argsort(x), lax.top_k(f(x), 2)),
    "platform_dependent": lambda f, x: lax.platform_dependent(x, cpu=f, tpu=jnp.sin),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_agree_with_the_cpu(name, step):
    agrees(lambda x: PROGRAMS[name](step, x), X)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys(impl, step):
    def function(key):
        key, other = jax.random.split(key)
        return jax.random.key_data(key), step(jax.random.normal(other, (4, 4)))

    agrees(function, jax.random.key(7, impl=impl))


def test_eager_ops(step):
    result = jnp.tanh(step(on_npu(X)))[1:].at[0].set(2)
    assert result.device.platform == "npu"
    assert_close(result, jnp.tanh(step(jnp.asarray(X)))[1:].at[0].set(2))


def test_debug_print(step, capsys):
    def function(x):
        jax.debug.print("before {}", x[0, 0], ordered=True)
        jax.debug.print("after {}", step(x)[0, 0], ordered=True)

    for _ in range(2):
        jax.jit(function)(on_npu(2 * np.eye(4, dtype=np.float32)))
    jax.effects_barrier()
    assert capsys.readouterr().out == "before 2.0\nafter 4.0\n" * 2


def test_pure_callbacks(step):
    def function(x):
        y = jax.pure_callback(np.sin, x, step(x))
        return jax.pure_callback(lambda y: jnp.cos(y) + 1, x, step(y))

    agrees(function, X)


def test_ordered_callbacks_keep_their_order_in_loops_and_across_calls(step):
    seen = []

    def note(label, *values):
        io_callback(lambda i, *_: seen.append((label, int(i))), None, *values, ordered=True)

    def body(i, x):
        note("late", i, y := jnp.tanh(step(x)))
        note("early", i)
        return y

    function = jax.jit(lambda x: lax.fori_loop(0, 2, body, x))
    function(function(on_npu(X)))
    jax.effects_barrier()
    assert seen == [("late", 0), ("early", 0), ("late", 1), ("early", 1)] * 2


def test_a_callback_on_constants_runs_in_every_call(step):
    numbers = iter(np.arange(9, dtype=np.float32))
    function = jax.jit(lambda x: step(x * io_callback(lambda: next(numbers), x[0, 0])))
    assert [function(on_npu(np.eye(4, dtype=np.float32)))[0, 0] for _ in range(3)] == [0, 1, 4]


def test_programs_that_differ_only_in_their_callback(step):
    for callback in (np.sin, np.cos):
        agrees(lambda x, callback=callback: jax.pure_callback(callback, x, step(x)), X)


def test_a_callback_may_use_the_npu(step):
    agrees(lambda x: jax.pure_callback(lambda y: np.asarray(jax.jit(step)(on_npu(y))), x, step(x)), X)


def test_an_error_in_a_callback_reaches_the_caller_and_spoils_nothing(step):
    def callback(x):
        if x[0, 0] == 0:
            raise ValueError("no zeros, please")
        return x

    function = jax.jit(lambda x: io_callback(callback, x, step(x), ordered=True))
    with pytest.raises(Exception, match="no zeros, please"):
        function(on_npu(0 * X)).block_until_ready()
    assert_close(function(on_npu(X)), step(X))


def test_callbacks_when_only_the_npu_is_asked_for():
    code = """
        import jax, jax.numpy as jnp, numpy as np
        @jax.jit
        def f(x):
            jax.debug.print("{}", (x @ x)[0, 0], ordered=True)
            return jax.pure_callback(np.negative, x, x)
        print(f(jnp.ones((2, 2)))[0, 0])
    """
    assert run_python(code, JAX_PLATFORMS="npu").stdout == "2.0\n-1.0\n"


def test_tokens_as_arguments_and_results(step, npu):
    function = jax.jit(lambda token, x: (lax.after_all(token, lax.create_token()), step(x)))
    with jax.default_device(npu):
        token, y = function(*function(lax.create_token(), X))
    assert type(token).__name__ == "Token"
    assert_close(y, step(step(X)))


def test_checkify(step):
    def function(x, i):
        checkify.check(i >= 0, "{i} is negative", i=i)
        return step(x)[i]

    checked = jax.jit(checkify.checkify(function, checkify.all_checks))
    errors = [checked(on_npu(X), i)[0].get() for i in (1, -1, 9)]
    assert errors[0] is None and "-1 is negative" in errors[1] and "out-of-bounds" in errors[2]


def test_donation(step):
    x = on_npu(X)
    result = jax.jit(step, donate_argnums=0)(x)
    assert x.is_deleted()
    assert_close(result, step(X))


def test_refs(step, npu):
    with jax.default_device(npu):
        ref = jax.new_ref(on_npu(X))
        update = jax.jit(lambda: ref.__setitem__(..., step(ref[...])))
        update(), update()
    assert_close(ref[...], step(step(X)))


def test_ahead_of_time(step):
    lowered = jax.jit(step).lower(on_npu(X))
    compiled = lowered.compile()
    assert "stablehlo" in lowered.as_text() and "f32[4,4]" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] > 0
    assert compiled.memory_analysis().argument_size_in_bytes == X.nbytes
    assert compiled.output_shardings == on_npu(X).sharding
    assert compiled.output_formats.layout.major_to_minor == (0, 1)
    assert_close(compiled(on_npu(X)), step(X))


@pytest.mark.parametrize("platforms", [["npu"], ["cpu", "npu"], ["npu", "tpu"]], ids="+".join)
def test_export(step, platforms):
    def function(x):
        return jnp.linalg.cholesky(step(x) / 99 + jnp.eye(len(x)))

    assert_close(jax.export.export(jax.jit(function), platforms=platforms)(X).call(on_npu(X)), on_cpu(function, X))
    any_square = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, n"), np.float32)
    assert_close(jax.export.export(jax.jit(step), platforms=platforms)(any_square).call(on_npu(X)), step(X))


def test_a_module_from_another_process_finds_lapack():
    lowered = jax.jit(lambda x: lax.linalg.cholesky(x, symmetrize_input=False)).lower(on_npu(X))
    code = f"""
        import jax, numpy as np
        from jaxlib import xla_client
        npu = jax.devices("npu")[0]
        loaded = npu.client.compile_and_load({lowered.as_text()!r}, xla_client.DeviceList((npu,)))
        print(np.asarray(loaded.execute([jax.device_put(4 * np.eye(4, dtype=np.float32), npu)])[0])[0, 0])
    """
    assert run_python(code).stdout == "2.0\n"


def test_transfers_both_ways(npu):
    cpu = jax.devices("cpu")[0]
    there = jax.device_put(jax.device_put(X, cpu), npu)
    back = jax.device_put(there + 1, cpu)
    assert (there.device, back.device) == (npu, cpu)
    assert_close(back, X + 1)


@pytest.mark.parametrize("view", [X.T, X[::-1], np.tile(X, 2)[:, ::2], np.broadcast_to(X[0], (4, 4))])
def test_strided_and_read_only_inputs(view, step, npu):
    with jax.default_device(npu):
        assert_close(jax.jit(step)(view), step(view))


def test_pickling_and_copying(step):
    result = step(on_npu(X))
    for twin in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert_close(twin, result)


def test_default_device(step, npu):
    with jax.default_device(npu):
        assert jax.jit(step)(jnp.ones((4, 4))).device == npu


def test_a_mesh_of_one_device(step, npu):
    mesh, rows = Mesh([npu], "x"), PartitionSpec("x")
    x = jax.device_put(X, NamedSharding(mesh, rows))
    constrained = jax.jit(lambda x: lax.with_sharding_constraint(step(x), NamedSharding(mesh, PartitionSpec())))
    assert_close(constrained(x), step(X))


def test_shard_map_and_pmap(step, npu):
    mapped = jax.shard_map(
        lambda x: lax.psum(step(x), "x"), mesh=Mesh([npu], "x"), in_specs=PartitionSpec("x"), out_specs=PartitionSpec()
    )
    assert_close(jax.jit(mapped)(X), step(X))
    assert_close(jax.pmap(lambda x: lax.psum(step(x), "i"), "i", devices=[npu])(X[None]), step(X)[None])


def test_memory_kinds(step, npu):
    kinds = {memory.kind for memory in npu.addressable_memories()}
    assert {"device", "pinned_host"} <= kinds
    for kind in kinds:
        sharding = make_single_device_sharding(npu, memory_kind=kind)
        function = jax.jit(lambda x: step(jax.device_put(x, jax.memory.Space.Device)), out_shardings=sharding)
        result = function(jax.device_put(X, sharding))
        assert result.sharding.memory_kind == kind
        assert_close(result, step(X))


def test_layouts_never_reorder_a_result(step):
    chosen_by_xla = jax.jit(lambda x: step(x).T, out_shardings=Format(Layout.AUTO))
    assert_close(chosen_by_xla(on_npu(X)), step(X).T)
    agrees(lambda x: with_layout_constraint(step(x), Layout((1, 0))), X)


def test_a_dot_that_asks_for_the_host_stays_there():
    check(on_the_host(lambda x: x @ x), X, regions=0)


def test_a_complex_convolution_stays_on_the_host():
    check(lambda x: jnp.abs(lax.conv(x, x, (1, 1), "SAME")), (X + 1j * X.T)[None, None], regions=0)


def test_a_program_for_several_devices_is_refused(npu):
    options = get_compile_options(num_replicas=2, num_partitions=1)
    with pytest.raises(Exception, match="jax-npu has one device, and this program is for 2"):
        npu.client.compile_and_load(jax.jit(jnp.sin).lower(X).as_text(), [npu, npu], options)


def test_a_library_may_call_back_from_its_own_primitive(step):
    def lower(ctx, x):
        avals = ctx.avals_in, ctx.avals_out
        return mlir.emit_python_callback(ctx, lambda x: (-x,), None, [x], *avals, has_side_effect=False)[0]

    negate = Primitive("negate_in_python")
    negate.def_abstract_eval(lambda x: x)
    mlir.register_lowering(negate, lower)
    agrees(lambda x: negate.bind(step(x)), X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int4])
def test_a_transfer_guard_sees_no_transfer_of_ours(dtype):
    def function(params, x):
        return jnp.sort(x @ (2 * params["w"]) + params["b"]).astype(dtype)

    arguments = {"w": np.eye(4, dtype=np.float32), "b": np.ones(4, np.float32)}, np.eye(4, dtype=np.float32)
    placed = on_npu(arguments)
    with jax.transfer_guard("disallow"), counting() as grown:
        actual = jax.device_get(jax.jit(function)(*placed))
    assert grown["device_flops"]
    assert_close(actual, on_cpu(function, *arguments))


def test_dlpack_export_says_what_to_do_instead():
    with pytest.raises(RuntimeError, match=r"DLPack.*numpy\.asarray"):
        np.from_dlpack(on_npu(np.ones(4, np.float32)))
    np.testing.assert_array_equal(np.from_dlpack(on_npu(X), device="cpu"), X)
