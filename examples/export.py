"""Writes ResNet-18 and MiniLM as OpenVINO models, with the files that the programs in without_jax/ read."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from jax import lax
from PIL import Image, ImageOps
from tokenizers import Tokenizer

import jax_npu
from classify_image import imagenet_labels
from models import minilm, resnet
from models.common import Params

sys.modules["openvino.tools.ovc"] = None  # Leaves out OpenVINO's converter, whose import sends telemetry.
import openvino as ov

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TOKENS = 128


def classify(params: Params, frame: jax.Array) -> dict[str, jax.Array]:
    """The five likeliest classes of a uint8 frame (height, width, RGB)."""
    image = ((frame / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)
    probabilities, classes = lax.top_k(jax.nn.softmax(resnet.resnet18(params, image[None])[0]), 5)
    return {"classes": classes, "probabilities": probabilities}


def embed(params: Params, ids: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    return {"embedding": minilm.embed(params, ids, mask)}


def write_resnet(params: Params, folder: Path) -> None:
    photo = Image.fromarray(skimage.data.chelsea())
    frame = np.asarray(ImageOps.fit(photo, (224, 224)))
    ov.save_model(jax_npu.to_openvino(classify, params, frame), folder / "resnet18.xml")

    labels = imagenet_labels()
    (folder / "labels.txt").write_text("\n".join(labels[str(index)] for index in range(len(labels))), encoding="utf-8")
    photo.save(folder / "cat.png")
    frame.tofile(folder / "cat.rgb")


def write_minilm(params: Params, folder: Path) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(minilm.NAME, "tokenizer.json"))
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))

    text = tokenizer.encode("The model is checked on this sentence, so it is a real one.")
    ids, mask = np.int32([text.ids]), np.int32([text.attention_mask])
    ov.save_model(jax_npu.to_openvino(embed, params, ids, mask), folder / "minilm.xml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_resnet(resnet.load(), folder)
    write_minilm(minilm.load(), folder)
    print(f"Wrote resnet18.xml and minilm.xml in {folder}")


if __name__ == "__main__":
    main()
