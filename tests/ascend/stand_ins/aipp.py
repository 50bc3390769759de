"""Static AIPP as Huawei's guide describes it, written down apart from specc's own."""

import re
from collections import defaultdict

import numpy as np
import yaml


def settings(text):
    return defaultdict(int, {key: yaml.safe_load(value) for key, value in re.findall(r"(\w+) *: *(\S+)", text)})


def image_shape(text, taken):
    it = settings(text)
    height, width = it["src_image_size_h"] or taken[2], it["src_image_size_w"] or taken[3]
    rows, channels = {"RGB888_U8": (2, 3), "YUV420SP_U8": (3, 1), "YUV400_U8": (2, 1)}[it["input_format"]]
    return [taken[0], height * rows // 2, width, channels]


def preprocessed(text, image):
    it, x = settings(text), image.astype(np.int64)
    if it["input_format"] == "YUV420SP_U8":
        height = x.shape[1] // 3 * 2
        colours = x[:, height:].reshape(len(x), height // 2, -1, 2).repeat(2, 1).repeat(2, 2)
        x = np.concatenate([x[:, :height], colours], 3)
    if it["crop"]:
        x = x[:, it["load_start_pos_h"] :, it["load_start_pos_w"] :][:, : it["crop_size_h"], : it["crop_size_w"]]
    if it["rbuv_swap_switch"]:
        x = x[..., [2, 1, 0] if it["input_format"] == "RGB888_U8" else [0, 2, 1]]
    planes = list(np.moveaxis(x, 3, 0))
    if it["csc_switch"]:
        centred = [plane - it[f"input_bias_{n}"] for n, plane in enumerate(planes)]
        mixed = (sum(it[f"matrix_r{row}c{n}"] * centred[n] for n in range(3)) >> 8 for row in range(3))
        planes = [(plane + it[f"output_bias_{row}"]).clip(0, 255) for row, plane in enumerate(mixed)]
    planes = [
        (plane - it[f"mean_chn_{n}"] - it[f"min_chn_{n}"]) * it.get(f"var_reci_chn_{n}", 1)
        for n, plane in enumerate(planes)
    ]
    sides = [(it[f"{a}_padding_size"], it[f"{b}_padding_size"]) for a, b in (("top", "bottom"), ("left", "right"))]
    return np.pad(np.stack(planes, 1), [(0, 0), (0, 0), *sides], constant_values=it["padding_value"])
