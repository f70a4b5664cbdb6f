import gzip
import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from support import counting, normal, on_npu

PARAMS, X = {"w": normal(16, 16), "b": normal(16)}, normal(8, 16)
FLOPS = 2 * 8 * 16 * 16


def model(params, x, exact=True):
    y = (x * params["b"]) @ params["w"]
    return jnp.dot(y, params["w"], precision="highest" if exact else None)


def test_the_report_names_what_stays_on_the_host_and_why():
    with counting() as grown:
        report = jax_npu.explain(model, PARAMS, X)
    assert not any(grown.values())
    plan = json.loads(json.dumps(report.to_dict()))
    line = f"test_report.py:{model.__code__.co_firstlineno + 2}"
    assert (plan["total_flops"], plan["offloaded_flops_fraction"]) == (2 * FLOPS, 0.5)
    (op,) = plan["host_ops"]
    assert (op["op"], op["source"], op["reason"]) == ("dot_general", line, "it asks for the highest precision")
    assert "50.0%" in str(report) and line in str(report)


def test_a_random_generator_does_not_crowd_out_what_ends_a_region():
    def noisy(params, x, key):
        keys = jax.random.split(key)
        x = x * jax.random.bernoulli(keys[0], 0.9, x.shape)
        x = x + jax.random.normal(keys[1], x.shape)
        return jnp.sort(x @ params["w"]) @ params["w"]

    report = jax_npu.explain(noisy, PARAMS, X, jax.random.key(0))
    assert len({(op["op"], op["source"], op["reason"]) for op in report.to_dict()["host_ops"]}) > 20
    assert "\nsort " in str(report) and "more: see" not in str(report) and not report.to_dict()["open_loops"]
    page = report._repr_html_()
    assert page.count('<tr class="host">') == 2 and "<td>sort</td>" in page and "<details>" in page


@pytest.mark.parametrize("function", [model, jax.jit(model, static_argnames="exact")])
def test_static_arguments_and_shapes(function):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (PARAMS, X))
    for plan in (jax_npu.explain(function, *shapes, exact=False), jax_npu.explain(function, PARAMS, X, False)):
        assert plan.to_dict()["offloaded_flops_fraction"] == 1
        assert plan.to_dict()["regions"][0]["input_bytes"] == X.nbytes


def test_flops_count_loop_trips_and_leave_out_what_is_folded():
    def looped(params, x):
        square = params["w"] @ params["w"]
        return jax.lax.fori_loop(0, 5, lambda _, h: jnp.tanh(h @ square + params["b"]), x)

    assert jax_npu.explain(looped, PARAMS, X).to_dict()["total_flops"] == 5 * FLOPS
    with counting() as grown:
        jax.jit(looped)(on_npu(PARAMS), X)
    assert (grown["region_calls"], grown["device_flops"]) == (5, 5 * FLOPS)


def test_strict_raises_with_the_line_and_the_reason(monkeypatch):
    monkeypatch.setenv("JAX_NPU_STRICT", "TRUE")
    jax.jit(lambda p, x: jnp.sort(model(p, x, exact=False)))(on_npu(PARAMS), X)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"dot_general at test_report.py:\d+ .* highest precision"):
        jax.jit(model)(on_npu(PARAMS), X)


def test_dumps_are_openvino_models(monkeypatch, tmp_path):
    from jax_npu.compiler.emit.openvino_import import ov

    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path / "new folder"))
    jax.jit(model)(on_npu(PARAMS), X)
    (xml,) = tmp_path.glob("*/*.xml")
    assert [list(port.shape) for port in ov.Core().read_model(xml).inputs] == [[8, 16]]


def test_the_page_has_regions_first_and_is_self_contained_and_escaped(tmp_path):
    scope = {"jnp": jnp}
    exec(compile("def f(p, x): return jnp.sort(x @ p['w']) @ p['w'] + p['b']", "<img src=x>&.py", "exec"), scope)
    report = jax_npu.explain(scope["f"], PARAMS, X)
    report.save(path := tmp_path / "report.html")
    page = path.read_text(encoding="utf-8")
    assert report._repr_html_() in page
    assert page.index("region_0") < page.index("region_1") < page.index("sort") < page.index("after region_0")
    assert "&lt;img src=x&gt;&amp;.py:1" in page and "width:50.0%" in page
    assert not any(tag in page for tag in ("<img", "<script", "<link", "http"))


@pytest.mark.parametrize("exact", [False, True], ids=["alone", "in-a-host-program"])
def test_regions_show_by_name_in_a_profile(exact, tmp_path):
    function, params = jax.jit(model, static_argnames="exact"), on_npu(PARAMS)
    function(params, X, exact=exact)
    with jax.profiler.trace(tmp_path):
        function(params, X, exact=exact), function(params, X, exact=exact)
    (trace,) = tmp_path.glob("**/*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    calls = [event for event in events if event.get("name") == "jit_model/region_0"]
    assert len(calls) == 2 and all(0 <= event["ts"] < 60e6 and event["dur"] > 0 for event in calls)


TWINS = {
    "attribute": lambda exact: lambda p, x: jnp.dot(x, p["w"], precision="highest" if exact else None) + p["b"],
    "constant": lambda large: lambda p, x: jnp.tanh(x @ p["w"] * (1e6 if large else 2.0)) @ p["w"],
    "edge": lambda early: lambda p, x: (y := x @ p["w"] + p["b"], jnp.sort(y if early else x) @ p["w"]),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_that_has_run_does_not_stand_in(name):
    first, second = (jax.jit(TWINS[name](flag)) for flag in (False, True))
    params = on_npu(PARAMS)
    before = jax_npu.explain(second, params, X).to_dict()
    first(params, X)
    assert jax_npu.explain(second, params, X).to_dict() == before != jax_npu.explain(first, params, X).to_dict()


def test_shapes_get_the_plan_that_arrays_get():
    def layers(p, x):
        for _ in range(2):
            x = x + jax.nn.standardize(x @ p["w"]) @ p["w"]
        return jax.nn.standardize(x) @ (p["q"].astype(jnp.float32) * p["scale"])

    params = {
        "w": normal(256, 256, scale=0.05),
        "q": normal(256, 64, scale=30).astype("int8"),
        "scale": normal(64) ** 2,
    }
    args = params, normal(8, 256)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    plan = jax_npu.explain(layers, *shapes).to_dict()
    assert plan == jax_npu.explain(layers, *args).to_dict() and plan["regions"][0]["weight_format"] == "int8"


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jitted", "plain"])
@pytest.mark.parametrize("is_closed_over", [False, True])
def test_refs(wrap, is_closed_over):
    def step(params, x, ref=None):
        (cache if ref is None else ref)[...] += x @ params["w"]

    params, cache = on_npu(PARAMS), jax.new_ref(on_npu(X))
    args = (params, X) if is_closed_over else (params, X, cache)
    plan = jax_npu.explain(wrap(step), *args).to_dict()
    assert (plan["total_flops"], plan["offloaded_flops_fraction"]) == (FLOPS, 1)
    np.testing.assert_array_equal(cache[...], X)
    with jax_npu.profile() as profile:
        jax.jit(step)(*args)
    assert profile.report("jit_step").to_dict() == plan


def test_a_polymorphic_export_is_planned_for_the_shape_given():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), "float32")
    exported = jax.export.export(jax.jit(lambda p, x: model(p, x, False)), platforms=["cpu", "npu"])(PARAMS, rows)
    for function, x in ((jax.jit(exported.call), X), (exported.call, jax.ShapeDtypeStruct((24, 16), "float32"))):
        plan = jax_npu.explain(function, on_npu(PARAMS), x).to_dict()
        assert (plan["total_flops"], plan["offloaded_flops_fraction"]) == (2 * FLOPS * x.shape[0] // 8, 1)


HIDDEN = {
    "a wrapper": lambda x, box: SimpleNamespace(array=x @ x.T),
    "beside an array": lambda x, box: (x + 1, SimpleNamespace(parts={"a": [x @ x.T]})),
    "a closure": lambda x, box: (x + 1, lambda y=x @ x.T: y),
    "an argument": lambda x, box: (x + 1, setattr(box, "array", x @ x.T)),
    "nowhere": lambda x, box: [].append(x @ x.T),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_results_that_jax_cannot_see_are_an_error(name):
    with pytest.raises(TypeError, match=r"in a pytree, or call it under jax_npu.profile"):
        jax_npu.explain(HIDDEN[name], X, SimpleNamespace())


def test_results_that_hold_no_array_are_no_error():
    report = jax_npu.explain(lambda x, options: (x @ x.T, options, jax.nn.relu, jnp.tanh, "a"), X, SimpleNamespace(a=1))
    assert report.to_dict()["offloaded_flops_fraction"] == 1


def test_a_call_that_cannot_be_traced_points_to_the_profile():
    with pytest.raises(jax.errors.TracerArrayConversionError, match=r"see jax_npu.profile"):
        jax_npu.explain(lambda x: np.asarray(x), X)


def test_the_first_lines_name_a_loop_of_unknown_length():
    def generate(params, x, count):
        return jax.lax.fori_loop(0, count, lambda _, h: model(params, h), x)

    report = jax_npu.explain(jax.jit(generate), on_npu(PARAMS), X, 3)
    line = f"test_report.py:{generate.__code__.co_firstlineno + 1}"
    assert report.to_dict()["open_loops"] == [{"source": line, "flops": 2 * FLOPS, "offloaded_flops_fraction": 0.5}]
    headline, second = str(report).splitlines()[:2]
    assert "loop of unknown length" in headline and line in second and "50.0%" in second
    assert "unknown length" not in str(jax_npu.explain(generate, PARAMS, X, 3))  # Here the count is static.


def test_many_lines_with_one_reason_do_not_crowd_out_another():
    scope = {"jnp": jnp}
    exec("def f(x, n):\n" + "  n = n * n\n" * 30 + "  return jnp.sort(x @ x.T), n", scope)
    text = str(jax_npu.explain(scope["f"], X, np.int32(1)))
    assert "\nsort " in text and "and 11 more" in text


def test_the_lines_of_libraries_stand_beside_the_users(monkeypatch):
    scope = {"jnp": jnp}
    for path, code in {
        "/env/site-packages/ops/backend/dense.py": "def dense(w, x): return jnp.dot(x, w, precision='highest')",
        "/env/site-packages/layers.py": "def layer(w, x): return dense(w, x)",
        "/env/site-packages/zoo/llama.py": "def llama(w, x):\n  x = jnp.sort(x)\n  return layer(w, x)",
        "/home/main.py": "def main(w, x): return llama(w, x)",
    }.items():
        exec(compile(code, path, "exec"), scope)
    sources = [op["source"] for op in jax_npu.explain(scope["main"], PARAMS["w"], X).to_dict()["host_ops"]]
    assert sources == ["main.py:1 (zoo/llama.py:2)", "main.py:1 (zoo/llama.py:3, ops/dense.py:1)"]
    monkeypatch.setenv("JAX_NPU_STRICT", "1")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"at main.py:1 \(zoo/llama.py:3, ops/dense.py:1\)"):
        jax.jit(scope["main"])(on_npu(PARAMS["w"]), X)
