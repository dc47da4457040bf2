"""The names that safetensors and the model hub give to types and files."""

import torch

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2},
    "BOOL": torch.bool,
}
PAIRED = torch.float4_e2m1fn_x2  # torch counts pairs along the last axis, and a header numbers
SUFFIX = ".safetensors"
METADATA = "__metadata__"
SAVE_ID = "snugfit.save"  # in the metadata of each shard, the same for all shards of one save


def stem(variant: str | None = None) -> str:
    return f"model.{variant}" if variant else "model"


def single_name(variant: str | None = None) -> str:
    """Returns the name of an unsharded file, which takes precedence over an index beside it."""
    return stem(variant) + SUFFIX


def index_name(variant: str | None = None) -> str:
    return f"model{SUFFIX}.index{f'.{variant}' if variant else ''}.json"
