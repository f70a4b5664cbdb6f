"""Ranks the paragraphs in a folder, or some sentences, by how near they are in meaning to a query, with MiniLM."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import chardet
import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import tqdm

import jax_npu
from models import minilm
from models.common import Params

BUCKETS = {"b": (4, 16), "t": (32, 128, 256)}  # Sizes of a batch and of a text. Each pair that is used compiles once.
WINDOW, OVERLAP = BUCKETS["t"][-1] - 2, 32  # In tokens. The model needs two more, to mark the start and the end.
MAX_MEGABYTES = 5


def read(path: Path) -> str:
    if path.stat().st_size > MAX_MEGABYTES * 10**6:
        raise ValueError(f"larger than {MAX_MEGABYTES} MB")
    if not path.is_file():
        raise ValueError("not an ordinary file or folder")
    data = path.read_bytes()
    encoding = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise ValueError("not text")
    return data.decode(encoding)


def paragraphs(folder: Path) -> Iterator[tuple[Path, int, str]]:
    """The file, first line and text of each paragraph in the folder and below it."""
    for path in sorted(folder.iterdir()):
        try:
            if path.name.startswith("."):
                raise ValueError("hidden")
            if path.is_dir() and not path.is_symlink():  # A link could lead in a circle.
                yield from paragraphs(path)
                continue
            lines = enumerate(re.split(r"\r\n|\r|\n", read(path)), start=1)
            for has_text, group in groupby(lines, key=lambda line: bool(line[1].strip())):
                if has_text:
                    numbers, texts = zip(*group, strict=True)
                    yield path, numbers[0], "\n".join(texts)
        except (OSError, ValueError) as error:
            print(f"Skipping {path}: {getattr(error, 'strerror', error)}.", file=sys.stderr)


def windows(tokenizer: Tokenizer, text: str) -> list[tuple[int, list[int]]]:
    """A text in overlapping parts that the model can take: the character at which each starts, and its tokens."""
    encoding, first, last = tokenizer.encode(text), *map(tokenizer.token_to_id, ("[CLS]", "[SEP]"))
    ids, offsets = encoding.ids[1:-1], encoding.offsets[1:]
    starts = range(0, max(len(ids) - OVERLAP, 1), WINDOW - OVERLAP)
    return [(offsets[start][0], [first, *ids[start : start + WINDOW], last]) for start in starts]


def embed_all(params: Params, texts: list[list[int]]) -> np.ndarray:
    """A unit vector for each list of tokens."""
    params = jax.device_put(params, jax.devices("npu")[0])
    embed = jax_npu.bucket(minilm.embed, (None, "b, t", "b, t"), BUCKETS)
    order = np.argsort([-len(text) for text in texts], kind="stable")  # Texts of like length share a batch.
    vectors, batch_size = {}, BUCKETS["b"][-1]
    # With a delay, the bar appears after the first batch, and so after the messages of starting the device.
    for start in tqdm(range(0, len(texts), batch_size), "Embedding", unit="batch", leave=False, delay=0.01):
        rows = order[start : start + batch_size]
        lengths = np.int32([len(texts[row]) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate([texts[row] for row in rows])
        vectors.update(zip(rows, np.asarray(embed(params, ids, mask)), strict=True))
    return np.stack([vectors[row] for row in range(len(texts))])


def search(query: str, candidates: list[tuple[Path | None, int, str]], top: int) -> None:
    try:
        tokenizer, params = Tokenizer.from_file(hf_hub_download(minilm.NAME, "tokenizer.json")), minilm.load()
    except OSError as error:
        sys.exit(f"error: cannot load {minilm.NAME}: {str(error).splitlines()[0]}")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    (_, query_ids), *rest = windows(tokenizer, query)
    if rest:
        sys.exit(f"error: the query is longer than the {WINDOW} tokens that the model takes")
    parts = [(index, *window) for index, (*_, text) in enumerate(candidates) for window in windows(tokenizer, text)]
    vectors = embed_all(params, [query_ids, *(ids for *_, ids in parts)])
    scores, best = vectors[1:] @ vectors[0], {}
    for part in np.argsort(-scores, kind="stable"):  # A long paragraph is ranked and shown by its best window.
        index, start, _ = parts[part]
        best.setdefault(index, (scores[part], start))

    print(f"Cosine similarity to: {query}")
    for index, (score, start) in list(best.items())[:top]:
        path, line, text = candidates[index]
        line += text.count("\n", 0, start)
        place, words = f"{path}:{line}  " if path else "", " ".join(text[start:].split())
        print(f"  {score:5.2f}  {place}{'...' * bool(text[:start].strip())}{words[:80]}{'...' * (len(words) > 80)}")
    print(f"\nOn {jax.devices('npu')[0].device_kind}: {jax_npu.stats()}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", help="what to look for, in quotes")
    parser.add_argument("sentences", nargs="*", default=[], help="what to rank in place of a folder, each in quotes")
    parser.add_argument("--folder", help="its text files are searched, and those of its subfolders")
    parser.add_argument("--top", type=int, help="how many to show (default: 5 paragraphs, or all sentences)")
    args = parser.parse_args(argv)
    if bool(args.folder) == bool(args.sentences):
        parser.error("after the query, give either --folder or some sentences, each in quotes")
    if args.top is not None and args.top < 1:
        parser.error("--top must be 1 or more")
    if not args.query.strip():
        sys.exit("error: the query is empty")
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # Windows would write a pipe in its old code page.

    candidates = [(None, 1, sentence) for sentence in args.sentences]
    try:
        candidates = candidates or list(paragraphs(Path(os.path.expanduser(args.folder))))
    except OSError as error:
        sys.exit(f"error: cannot search {args.folder}: {error.strerror}")
    if not candidates:
        sys.exit(f"error: found no text in {args.folder}")
    search(args.query, candidates, args.top or len(args.sentences) or 5)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
