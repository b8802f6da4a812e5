"""The forms of weight that checkpoints give the matmuls."""

import dataclasses
import math

from hybridserve.pallas_kernels.common.shapes import MatmulShape, MlpShape

FP8 = "float8_e4m3fn"


def stored_as(form, groups, outputs, inputs, dtype="bfloat16", **others):
    block = math.gcd(outputs, 128), math.gcd(inputs, 128)
    stored, block, fields = {
        "plain": (dtype, None, {}),
        "in_fp8": (FP8, block, {"fp8_activations": True}),
        "widened": (FP8, block, {}),
        "int8": ("int8", block, {}),
        "fp8_by_row": (FP8, None, {"row_scales": True}),
        "int8_by_row": ("int8", None, {"row_scales": True}),
        "nvfp4": ("float4_e2m1fn", (1, 16), {"scale_dtype": FP8, "row_scales": True}),
        "gptq": ("uint4", (1, block[1]), {"scale_dtype": "float16"}),
        "awq": ("uint4", (1, 32), {"scale_dtype": "bfloat16", "zeros": True}),
        "int4": ("uint4", (1, 64), {}),
    }[form]
    return MatmulShape(groups, outputs, inputs, dtype, stored, block, **fields, **others)


def mlp(groups, hidden, inner, weights="plain", *, dtype="bfloat16", gated=True, **others):
    gate_up = stored_as(weights, groups, inner, hidden, dtype)
    gate_up = dataclasses.replace(gate_up, outputs=(1 + gated) * inner)
    return MlpShape(gate_up, stored_as(weights, groups, hidden, inner, dtype), **others)
