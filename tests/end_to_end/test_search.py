"""`make search` and `make embed`, with one layer of MiniLM."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import search
from models import minilm
from support import counting, on_cpu

NOTE = "The naïve café owner\u2019s résumé\ncosts €5.\n \t\n\nCrème brûlée is served at noon.\n"


@pytest.fixture(scope="module")
def params():
    params = minilm.load()
    return params | {"encoder": {"layer": {"0": params["encoder"]["layer"]["0"]}}}


@pytest.fixture
def word_vectors(params, monkeypatch):
    """For the tests of what is ranked: the mean of a text's word vectors stands in for the model."""

    def embed_all(_, texts):
        vectors = np.stack([params["embeddings"]["word_embeddings"]["weight"][text].mean(axis=0) for text in texts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(search, "embed_all", embed_all)


@pytest.mark.emulator
def test_any_batch_and_length_runs_on_the_device_and_gives_the_unpadded_vectors(params, cost_model):
    random = np.random.default_rng(0)
    texts = [
        random.integers(1000, 9000, length).tolist() for length in random.permutation(np.arange(3, 32)).tolist() * 2
    ]
    with counting() as grown:
        vectors = search.embed_all(params, texts)
    assert (grown["device_compiles"], grown["region_calls"], grown["host_fallbacks"]) == (1, 4, 0)
    for row in (0, 57):
        ids = np.int32([texts[row]])
        np.testing.assert_allclose(vectors[row], on_cpu(minilm.embed, params, ids, np.ones_like(ids))[0], atol=1e-3)


def test_the_best_paragraphs_are_shown_with_file_and_line(word_vectors, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.txt").write_text("The bakery opens at seven.\n\nShares fell.\n")
    (tmp_path / "sub" / "b.md").write_text("# Pets\n\nThe cat\nsleeps.\n")
    search.main(["--folder=~/", "--top=2", "the cat sleeps."])
    _, first, second, blank, _ = capsys.readouterr().out.splitlines()
    assert first == f"   1.00  {tmp_path / 'sub' / 'b.md'}:3  The cat sleeps." and second and not blank


def test_sentences_are_ranked_by_the_first(word_vectors, capsys):
    search.main(["A cat", "Shares fell.", "The cat sleeps."])
    assert re.findall(r"\d\.\d\d  (.*)", capsys.readouterr().out) == ["The cat sleeps.", "Shares fell."]


def test_the_end_of_a_long_paragraph_is_found(word_vectors, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Shares fell again.\n" * 111 + "The cat sleeps.\n" * 20 + "\nA dog barks.\n")
    search.main([f"--folder={tmp_path}", "sleeping cat"])
    printed = capsys.readouterr().out
    assert "a.txt:112  ...The cat sleeps." in printed.splitlines()[1] and printed.count("a.txt") == 2


@pytest.mark.parametrize("length", [1, 254, 255, 476, 477])
def test_windows_fit_the_model_and_hold_every_token(length):
    tokenizer = Tokenizer.from_file(hf_hub_download(minilm.NAME, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())[:length]
    parts = [ids for _, ids in search.windows(tokenizer, " ".join(words))]
    assert max(map(len, parts)) <= 256 and (len(parts) == 1) == (length <= 254)
    assert {tokenizer.id_to_token(token) for ids in parts for token in ids} == {"[CLS]", *words, "[SEP]"}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_are_read_as_people_save_them(encoding, newline, tmp_path):
    (path := tmp_path / "a.txt").write_text(NOTE, encoding, newline=newline)
    lines = NOTE.splitlines()
    assert list(search.paragraphs(tmp_path)) == [(path, 1, "\n".join(lines[:2])), (path, 5, lines[4])]


def test_an_accent_far_into_a_file_is_read(tmp_path):
    (tmp_path / "a.txt").write_text(text := "Plain words.\n" * 20_000 + NOTE, "utf-8")
    assert search.read(tmp_path / "a.txt") == text


def test_what_cannot_be_searched_is_skipped_with_a_word(tmp_path, capsys):
    (tmp_path / ".git").mkdir()
    (tmp_path / "circle").symlink_to(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "gone.txt").symlink_to("nowhere")
    (tmp_path / "huge.log").write_bytes(b"a" * 5_000_001)
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "text").write_text("Hello.")
    assert list(search.paragraphs(tmp_path)) == [(tmp_path / "text", 1, "Hello.")]
    assert capsys.readouterr().err.replace(f"Skipping {tmp_path}/", "").splitlines() == [
        ".git: hidden.",
        "circle: not an ordinary file or folder.",
        "gone.txt: No such file or directory.",
        "huge.log: larger than 5 MB.",
        "photo.png: not text.",
        "pipe: not an ordinary file or folder.",
    ]


@pytest.mark.parametrize(
    ("folder", "query", "message"),
    [
        ("missing", "cat", "cannot search missing: No such file"),
        ("a.txt", "cat", "cannot search a.txt: Not a directory"),
        ("empty", "cat", "found no text in empty"),
        (".", " ", "the query is empty"),
        pytest.param(".", "cat " * 255, "the query is longer than the 254 tokens", id="long"),
    ],
)
def test_bad_input_gets_one_line(folder, query, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("a.txt").write_text("Hello.")
    with pytest.raises(SystemExit, match=f"^error: {message}.*$"):
        search.main([f"--folder={folder}", query])


def test_make_passes_values_as_typed(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    makefile, value = Path(__file__).parents[2] / "Makefile", """-it's  "my" $HOME $(PWD) `pwd`, #1"""

    def make(*words):
        command = ["make", "-sf", makefile, "-o", "v/installed", "-o", "v/search.group", "VENV=v", "BIN=."]
        command += [f"PYTHON={sys.executable}", *words]
        done = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True, capture_output=True)
        return done.stdout.splitlines()[1:] or done.stderr

    assert make("search", f"FOLDER={value}", f"QUERY={value}") == [f"--folder={value}", "--", value]
    assert "name a folder and a query" in make("search", "FOLDER=notes")
    assert make("embed", 'ARGS="a b" c') == ["a b", "c"] and len(make("embed")) == 4
