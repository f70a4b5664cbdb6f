"""Classifies a photo with a pretrained ResNet-18, under jax.jit on the NPU."""

import argparse
import json
import statistics
import time
from pathlib import Path

import jax
import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import jax_npu
from models import resnet

SAMPLE_CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image"


def preprocess(photo: Image.Image) -> np.ndarray:
    """A batch of one, as the weights expect it: the central 95% at 224 by 224, normalised, channels first."""
    upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(upright, (224, 224), Image.Resampling.BICUBIC, bleed=0.025)
    pixels = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], dtype=np.float32)


def imagenet_labels() -> dict[str, str]:
    # timm's repository has no class names; this one has the same classes in the same order.
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    return json.loads(config.read_text(encoding="utf-8"))["id2label"]


def classify(params: resnet.Params, image: jax.Array) -> tuple[np.ndarray, float]:
    """The logits, and the median seconds of a warm call, on the device that holds the arrays."""
    model = jax.jit(resnet.resnet18)
    seconds = []
    for _ in range(25):
        start = time.perf_counter()
        logits = model(params, image).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return np.asarray(logits)[0], statistics.median(seconds[5:])  # the first calls compile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help=f"an image file (default: {SAMPLE_CREDIT})")
    path = parser.parse_args().photo
    try:
        image = preprocess(Image.open(path) if path else Image.fromarray(skimage.data.chelsea()))
    except Image.UnidentifiedImageError:
        parser.error(f"{path} is not an image in a known format; try a JPEG or PNG")
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")

    params, labels = resnet.load(), imagenet_labels()
    npu, cpu = jax.devices("npu")[0], jax.devices("cpu")[0]
    on_npu = jax.device_put((params, image), npu)
    logits, npu_seconds = classify(*on_npu)
    _, cpu_seconds = classify(*jax.device_put((params, image), cpu))

    print(f"Photo: {path or SAMPLE_CREDIT}")
    probabilities = np.asarray(jax.nn.softmax(logits))
    for index in np.argsort(-probabilities)[:5]:
        print(f"  {probabilities[index]:6.1%}  {labels[str(index)]}")

    print()
    print(jax_npu.explain(resnet.resnet18, *on_npu))

    print("\nMedian time of a warm call:")
    print(f"  {npu_seconds * 1e3:6.1f} ms  jax-npu, on {npu.device_kind}")
    print(f"  {cpu_seconds * 1e3:6.1f} ms  JAX's CPU backend, on {cpu.device_kind}")


if __name__ == "__main__":
    main()
