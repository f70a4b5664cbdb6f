import gzip
import json

import jax
import jax.numpy as jnp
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
    assert "\nsort " in str(report) and "more: see" not in str(report)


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


def test_the_page_is_in_program_order_self_contained_and_escaped(tmp_path):
    scope = {"jnp": jnp}
    exec(compile("def f(p, x): return jnp.sort(x @ p['w']) @ p['w'] + p['b']", "<img src=x>&.py", "exec"), scope)
    report = jax_npu.explain(scope["f"], PARAMS, X)
    report.save(path := tmp_path / "report.html")
    page = path.read_text(encoding="utf-8")
    assert report._repr_html_() in page
    assert page.index("region_0") < page.index("sort") < page.index("region_1")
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
