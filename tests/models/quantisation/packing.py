"""Packs weights as each format's description says, in sizes and modules that the libraries' fixtures lack."""

import re
import shutil

import ml_dtypes
import numpy as np

from tests.models.editing import edit_config, edit_tensors

FP8 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(nibbles, order=range(8)):
    """Packs the last dimension."""
    padded = np.pad(nibbles, ((0, 0), (0, -nibbles.shape[1] % 8))).astype(np.uint32)
    eights = padded.reshape(len(nibbles), -1, 8)
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).view(np.int32)


def integers(rng, shape, group, symmetric, dtype=np.float16):
    """Returns nibbles, zero points, scales and the weights that they stand for."""
    cells = shape[0], -(-shape[1] // group)
    nibbles, zeros = (
        rng.integers(0, 16, shape),
        np.full(cells, 8) if symmetric else rng.integers(0, 16, cells),
    )
    scales, of_input = rng.uniform(0.01, 0.03, cells).astype(dtype), np.arange(shape[1]) // group
    return nibbles, zeros, scales, (nibbles - zeros[:, of_input]) * scales.astype(np.float32)[:, of_input]


def gptq(rng, shape, group=32, symmetric=False, offset=0x11111111):
    nibbles, zeros, scales, numbers = integers(rng, shape, group, symmetric)
    qzeros = (words(zeros.T).view(np.uint32) - np.uint32(offset)).view(np.int32)
    g_idx = np.arange(shape[1], dtype=np.int32) // group
    return {"qweight": words(nibbles).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}, numbers


def awq(rng, shape, group=32):
    nibbles, zeros, scales, numbers = integers(rng, shape, group, False)
    packed = {"qweight": words(nibbles.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
    return packed | {"scales": scales.T}, numbers


def packed_int4(rng, shape, group=32):
    nibbles, zeros, scales, numbers = integers(rng, shape, group, False, ml_dtypes.bfloat16)
    packed = {"weight_packed": words(nibbles), "weight_zero_point": words(zeros.T).T}
    return packed | {"weight_scale": scales, "weight_shape": np.array(shape)}, numbers


def int8(rng, shape, group=32):
    """As `int-quantized` stores it."""
    values, of_input = rng.integers(-128, 128, shape, np.int8), np.arange(shape[1]) // group
    scales = rng.uniform(0.001, 0.002, (shape[0], -(-shape[1] // group))).astype(np.float16)
    return {"weight": values, "weight_scale": scales}, values * scales.astype(np.float32)[:, of_input]


def packed_int8(rng, shape, group=32):
    stored, numbers = int8(rng, shape, group)
    unsigned = (stored.pop("weight").astype(np.int32) + 128).reshape(shape[0], -1, 4)
    return stored | {"weight_packed": (unsigned << [0, 8, 16, 24]).sum(-1).astype(np.int32)}, numbers


def gptq_int8(rng, shape, group=32):
    stored, numbers = packed_int8(rng, shape, group)
    scales, g_idx = stored["weight_scale"].T, np.arange(shape[1], dtype=np.int32) // group
    qzeros = np.full((len(scales), shape[0] // 4), 0x7F7F7F7F, np.int32)
    return {"qweight": stored["weight_packed"].T, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}, numbers


def nvfp4(rng, shape):
    codes, overall = rng.integers(0, 16, shape, np.uint8), np.array(rng.uniform(0.01, 0.03), np.float32)
    scales = rng.uniform(0.5, 2, (shape[0], shape[1] // 16)).astype(FP8)
    packed = {
        "weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": overall,
    }
    return packed, E2M1[codes] * scales.astype(np.float32).repeat(16, 1) * overall


def fp8(rng, shape, scale_shape=(), block=(1, 1)):
    stored, scales = (
        rng.normal(size=shape).astype(FP8),
        np.array(rng.uniform(0.05, 0.2, scale_shape), np.float32),
    )
    spread = np.kron(scales, np.ones(block, np.float32))[: shape[0], : shape[1]]
    return {"weight": stored, "weight_scale": scales}, stored.astype(np.float32) * spread


def modelopt_blocks(rng, shape, leaf="weight_scale"):
    """ModelOpt's own scales have four dimensions. Those that it copies from a block-FP8 release have two."""
    rows, columns = (-(-side // 128) for side in shape)
    stored, numbers = fp8(rng, shape, (rows, columns), (128, 128))
    scales = stored.pop("weight_scale")
    return stored | {leaf: scales.reshape(rows, 1, columns, 1) if leaf == "weight_scale" else scales}, numbers


def modelopt_channels(rng, shape):
    stored, numbers = fp8(rng, shape, (shape[0], 1), (1, shape[1]))
    return stored | {"weight_scale": stored["weight_scale"][:, 0]}, numbers


def compressed(**weights):
    groups = {"all": {"targets": ["Linear", "Embedding"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "lm_head": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "lm_head": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT4 = compressed(type="int", num_bits=4, group_size=32, symmetric=False)


def write_packed(source, parent, modules, pack, config):
    """Gives the modules that match a pattern new weights. Returns that folder, and its dequantised twin."""
    folder, twin = (shutil.copytree(source, parent / name) for name in ("packed", "twin"))
    rng, stored = np.random.default_rng(0), {}

    def dequantised(tensors):
        for name, tensor in sorted(tensors.items()):
            if name.endswith(".weight") and re.fullmatch(modules, module := name.removesuffix(".weight")):
                packed, numbers = pack(rng, tensor.shape)
                stored.update({f"{module}.{leaf}": np.array(t, order="C") for leaf, t in packed.items()})
                tensors[name] = numbers.astype(np.float32)
            else:
                stored[name] = tensor
        return tensors

    edit_tensors(twin, dequantised)
    edit_tensors(folder, lambda _: stored)
    edit_config(folder, lambda given: given | {"quantization_config": config})
    return folder, twin
