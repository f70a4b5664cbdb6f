"""The Python programs of `make export`, with smaller models."""

from pathlib import Path

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

import export
from exported import on_cpu
from models import minilm, resnet
from support import normal, run_python

PROGRAMS = Path(export.__file__).parent / "without_jax"


def rows_printed_by(program, *arguments):
    """Each line after the title, as a number and a text. The program cannot import JAX, and must load no telemetry."""
    process = run_python(
        f"""
        import runpy, sys
        sys.modules.update(jax=None, jaxlib=None, jax_npu=None)
        sys.argv[1:] = {[*map(str, arguments)]}
        runpy.run_path({str(PROGRAMS / program)!r})
        assert not [name for name in sys.modules if "telemetry" in name]
        """
    )
    assert (process.returncode, process.stderr) == (0, "")
    title, *lines = process.stdout.splitlines()
    assert "on the CPU" in title or "on the NPU" in title
    numbers, texts = zip(*(line.split(maxsplit=1) for line in lines), strict=True)
    return [float(number.rstrip("%")) for number in numbers], list(texts)


def test_a_photo_gets_the_classes_that_jax_gives(monkeypatch, tmp_path):
    def one_layer(params, image):
        return jax.nn.relu(resnet.conv(params, image, stride=8)).mean(axis=(2, 3)) @ params["head"]

    monkeypatch.setattr(resnet, "resnet18", one_layer)
    params = {"weight": normal(16, 3, 3, 3, scale=0.3), "head": normal(16, 1000, seed=1)}
    export.write_resnet(params, tmp_path)
    percentages, names = rows_printed_by("classify.py", tmp_path, tmp_path / "cat.png")

    frame = np.fromfile(tmp_path / "cat.rgb", np.uint8).reshape(224, 224, 3)
    classes, probabilities = on_cpu(export.classify, params, frame)
    labels = export.imagenet_labels()
    assert names == [labels[str(index)] for index in classes]
    assert percentages == pytest.approx(100 * probabilities, abs=0.2)


def test_sentences_get_the_scores_that_jax_gives(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "TOKENS", 32)
    params = minilm.load()
    params["encoder"]["layer"] = {"0": params["encoder"]["layer"]["0"]}
    export.write_minilm(params, tmp_path)
    texts = ["A small cat", "Shares fell. " * 100, "The kitten sleeps."]
    scores, ranked = rows_printed_by("rank.py", tmp_path, *texts)

    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    ids, mask = np.int32([each.ids for each in tokens]), np.int32([each.attention_mask for each in tokens])
    (vectors,) = on_cpu(export.embed, params, ids, mask)
    assert ranked == [texts[2], texts[1]]
    assert scores == pytest.approx(vectors[[2, 1]] @ vectors[0], abs=2e-3)
