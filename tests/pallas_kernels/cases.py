"""The shapes and batches on which every back end of every op is tested."""

from hybridserve.pallas_kernels import (
    causal_conv,
    gated_delta_decode,
    gated_delta_prefill,
    page_write,
    paged_attention,
)
from hybridserve.pallas_kernels.examples import DECODES, MIXED, Row, Scenario
from hybridserve.pallas_kernels.shapes import AttentionShape, ConvShape, DeltaShape

FAMILY = {
    paged_attention.OP: AttentionShape,
    page_write.OP: AttentionShape,
    gated_delta_decode.OP: DeltaShape,
    gated_delta_prefill.OP: DeltaShape,
    causal_conv.OP: ConvShape,
}

# Few heads, so that interpreting is quick. "wide" has real models' head sizes.
SHAPES = {
    AttentionShape: {
        "tiny": AttentionShape(4, 2, 32, 16, "float32", "float32"),
        "wide": AttentionShape(4, 1, 256, 16, "bfloat16", "bfloat16"),
        "odd_group": AttentionShape(3, 1, 64, 8, "bfloat16", "bfloat16"),
        "big_pages": AttentionShape(2, 2, 128, 128, "float32", "bfloat16"),
    },
    DeltaShape: {
        "tiny": DeltaShape(1, 2, 16, 8, "float32"),
        "wide": DeltaShape(1, 2, 128, 128, "bfloat16"),
    },
    ConvShape: {
        "tiny": ConvShape(96, 4, "float32"),
        "wide": ConvShape(2048, 4, "bfloat16"),
    },
}

REAL_SHAPES = {
    AttentionShape: {
        "qwen3.5-4b": AttentionShape(16, 4, 256, 16, "bfloat16", "bfloat16"),
        "qwen3.5-27b": AttentionShape(24, 4, 256, 16, "bfloat16", "bfloat16"),
        "llama-8b": AttentionShape(32, 8, 128, 16, "bfloat16", "bfloat16"),
        "smollm2": AttentionShape(9, 3, 64, 16, "bfloat16", "bfloat16"),
    },
    DeltaShape: {
        "qwen3.5-0.8b": DeltaShape(16, 16, 128, 128, "bfloat16"),
        "qwen3.5-4b": DeltaShape(16, 32, 128, 128, "bfloat16"),
        "qwen3.5-27b": DeltaShape(16, 48, 128, 128, "bfloat16"),
    },
    ConvShape: {
        "qwen3.5-0.8b": ConvShape(6144, 4, "bfloat16"),
        "qwen3.5-4b": ConvShape(8192, 4, "bfloat16"),
        "qwen3.5-27b": ConvShape(10240, 4, "bfloat16"),
    },
}

SCENARIOS = {
    "decodes": DECODES,
    "mixed": MIXED,
    "one_long_decode": Scenario((Row("decode", 1, 1100),), 1, 1),
    "full_bucket": Scenario((Row("prefill", 13, 3), Row("prefill", 3, 1, snapshots=(1, 2))), 16, 4),
    "several_chunks": Scenario((Row("prefill", 200, 300, snapshots=(130,)),), 256, 2),
    "poisoned_neighbours": Scenario(
        (
            Row("decode", 1, 9, poisoned=True),
            Row("decode", 1, 9),
            Row("prefill", 5, 3),
            Row("prefill", 6, poisoned=True),
            Row("prefill", 7),
        ),
        32,
        8,
    ),
    "empty": Scenario((Row("decode", 0, 4),), 2, 2),
}
