"""Ranks sentences by how near they are in meaning to a query, with the exported MiniLM: rank.py FOLDER QUERY TEXT..."""

import sys
from pathlib import Path

sys.modules["openvino.tools.ovc"] = None  # Leaves out OpenVINO's converter, whose import sends telemetry.
import numpy as np
import openvino as ov
from tokenizers import Tokenizer

if len(sys.argv) < 4:
    sys.exit(__doc__)
folder, query, sentences = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]

core = ov.Core()
device = "NPU" if "NPU" in core.available_devices else "CPU"
settings = {"CACHE_DIR": str(folder / "cache")} if device == "NPU" else {"INFERENCE_PRECISION_HINT": "f32"}
model = core.compile_model(folder / "minilm.xml", device, settings)
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))  # It pads or cuts each text to the model's length.


def embed(text: str) -> np.ndarray:
    tokens = tokenizer.encode(text)
    return model({"ids": np.int32([tokens.ids]), "mask": np.int32([tokens.attention_mask])})["embedding"][0]


scores = np.stack([embed(sentence) for sentence in sentences]) @ embed(query)
print(f"MiniLM on the {device}, from Python: {query}")
for index in np.argsort(-scores):
    print(f"{scores[index]:7.3f}  {sentences[index]}")
