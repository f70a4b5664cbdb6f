"""Classifies a photo with the exported ResNet-18: classify.py FOLDER PHOTO"""

import sys
from pathlib import Path

sys.modules["openvino.tools.ovc"] = None  # Leaves out OpenVINO's converter, whose import sends telemetry.
import numpy as np
import openvino as ov
from PIL import Image, ImageOps

if len(sys.argv) != 3:
    sys.exit(__doc__)
folder, photo = Path(sys.argv[1]), Image.open(sys.argv[2])

core = ov.Core()
device = "NPU" if "NPU" in core.available_devices else "CPU"
settings = {"CACHE_DIR": str(folder / "cache")} if device == "NPU" else {"INFERENCE_PRECISION_HINT": "f32"}
model = core.compile_model(folder / "resnet18.xml", device, settings)

frame = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
result = model({"frame": np.array(frame)})

labels = (folder / "labels.txt").read_text(encoding="utf-8").splitlines()
print(f"ResNet-18 on the {device}, from Python:")
for index, probability in zip(result["classes"], result["probabilities"], strict=True):
    print(f"{probability:7.1%}  {labels[index]}")
