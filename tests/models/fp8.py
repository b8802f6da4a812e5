"""Writes a tiny checkpoint as Qwen's block-FP8 releases are written, and its dequantised twin."""

import re
import shutil

import ml_dtypes
import numpy as np

from tests.models.editing import edit_config, edit_tensors

PLAIN = (
    r".*\.(in_proj_a|in_proj_b|conv1d|mlp\.gate|shared_expert_gate|embed_tokens|visual\..*)|lm_head|mtp\.fc"
)


def quantise(tensor, block, rng):
    """Returns the bytes, the scales and the numbers that they stand for. No two scales are alike."""
    height, width = block
    rows, columns = -(-tensor.shape[-2] // height), -(-tensor.shape[-1] // width)
    scales = np.abs(tensor).max() / 448 * rng.uniform(1, 8, (*tensor.shape[:-2], rows, columns))
    scales = scales.astype(np.float32)
    spread = scales.repeat(height, -2).repeat(width, -1)[..., : tensor.shape[-2], : tensor.shape[-1]]
    stored = (tensor / spread).astype(ml_dtypes.float8_e4m3fn)
    return stored, scales, stored.astype(np.float32) * spread


def write_fp8(source, parent, block=(128, 128)):
    """Returns the two folders."""
    fp8, twin = (shutil.copytree(source, parent / name) for name in ("fp8", "twin"))
    rng, quantised, skipped = np.random.default_rng(0), {}, []

    def dequantised(tensors):
        quantised.update(tensors)
        for name, tensor in sorted(tensors.items()):
            module = name.removesuffix(".weight")
            if re.fullmatch(PLAIN, module):
                skipped.append(module)
            elif tensor.ndim > 1:
                parts = quantise(tensor.astype(np.float32), block, rng)
                quantised[name], quantised[f"{name}_scale_inv"], tensors[name] = parts
        return tensors

    edit_tensors(twin, dequantised)
    edit_tensors(fp8, lambda _: quantised)
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": skipped,
    }
    edit_config(fp8, lambda config: config | {"quantization_config": settings})
    return fp8, twin
