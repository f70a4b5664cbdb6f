import re
import runpy
from pathlib import Path
from textwrap import indent
from types import SimpleNamespace

import numpy as np
import pytest

import jax_npu

ROOT = Path(__file__).resolve().parents[2]
GENERATED = runpy.run_path(str(ROOT / "tools" / "generate_docs.py"))["PAGES"]
PAGES = {page: page.read_text(encoding="utf-8") for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def code_in(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("name", GENERATED)
def test_generated_pages_are_up_to_date(name):
    assert PAGES[ROOT / "docs" / name] == GENERATED[name](), "run tools/generate_docs.py"


@pytest.mark.parametrize(
    "page",
    [page for page, text in PAGES.items() if "```python\n" in text and page.name != "libraries.md"],
    ids=lambda p: p.name,
)
def test_the_code_on_a_page_runs_and_prints_what_the_page_shows(page, cost_model, capsys, monkeypatch, tmp_path):
    """test_libraries.py runs the page on libraries, which may not work with the newest JAX."""
    monkeypatch.chdir(tmp_path)
    if asked := re.search(r"^JAX_NPU_DEVICE=(\S+) python", PAGES[page], re.MULTILINE):
        monkeypatch.setenv("JAX_NPU_DEVICE", asked[1])
    exec(compile(code_in(PAGES[page]), "model.py", "exec"), {})
    printed = capsys.readouterr().out
    assert all(shown in printed for shown in re.findall(r"```text\n(.*?)```", PAGES[page], re.DOTALL)), printed


def test_the_example_of_the_background_answers_on_the_host_and_then_on_the_device(cost_model, monkeypatch):
    before, example = PAGES[ROOT / "docs" / "usage.md"].split("### Warm up")[0].split("JAX_NPU_BACKGROUND=on")
    exec(code_in(before), names := {})
    monkeypatch.setenv("JAX_NPU_BACKGROUND", "on")
    with jax_npu.profile() as profile:
        exec(code_in(example), names)
    (row,) = (row for row in profile.to_dict()["functions"] if row["calls"])
    assert (row["calls"], row["calls_while_compiling"], row["launches"]) == (2, 1, 1)


def test_excerpts_and_paths_are_the_sources_own():
    patterns = "jax_npu/**/*.py", "tests/compiler/**/*.py", "examples/without_jax/*.py"
    source = "".join(path.read_text(encoding="utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    text = "".join(PAGES.values())
    assert all(excerpt.strip() in source for excerpt in re.findall(r"```py\n(.*?)```", text, re.DOTALL))
    (excerpt,) = re.findall(r"```cpp\n(.*?)```", text, re.DOTALL)
    assert indent(excerpt, "  ") in (ROOT / "examples" / "without_jax" / "classify.cc").read_text(encoding="utf-8")
    paths = re.findall(r"`((?:jax_npu|plugin|tests|tools|benchmarks)/[\w/.]*)`", text)
    assert paths and not [path for path in paths if not (ROOT / path).exists()]


def test_the_advice_on_tiles_suits_the_chip():
    exec(re.search(r"def tiles_for.*?(?=```)", PAGES[ROOT / "docs" / "shipping.md"], re.DOTALL)[0], names := {})
    model = jax_npu.to_openvino(lambda x: x @ x, None, np.eye(512, dtype=np.float32))

    def tiles(platform, most):
        facts = {"DEVICE_ARCHITECTURE": platform, "NPU_MAX_TILES": most}
        return names["tiles_for"](SimpleNamespace(get_property=lambda _, name: facts[name]), model)

    assert [tiles("4000", 6), tiles("4000", 5), tiles("3720", 2)] == [{"NPU_TILES": 6}, {"NPU_TILES": 5}, {}]


def test_links_lead_somewhere():
    links = [page.parent / link for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert links and not [link for link in links if not link.exists()]


def test_links_to_sections_lead_to_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page.resolve()], re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page.parent / (name or page.name), anchor)
        for page, text in PAGES.items()
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text)
    ]
    assert links and not [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)]
