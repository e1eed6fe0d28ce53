# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a tensor's type number means: in llama.cpp, in its past, and in its forks."""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES

from vllm.utils.gguf_formats import FORMATS

OTHER_QUANTIZATION = (
    "Use another quantization, of a type that today's llama.cpp writes, such as Q4_K_M"
)


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


# The gguf package adds those that have no kernels. It lacks the newest.
TYPES = {
    int(kind): TensorType(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()
} | {
    format.id: TensorType(format.name, format.block_values, format.block_bytes)
    for format in FORMATS.values()
}

# Numbers that forks were using before llama.cpp gave them to a type of its own.
CONTESTED = range(40, 44)

# By whose they are, runs of types with consecutive numbers, each by its first number.
_FOREIGN = {
    "which llama.cpp has removed": {
        4: "Q4_2 Q4_3",
        31: "Q4_0_4_4 Q4_0_4_8 Q4_0_8_8",
        36: "IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8",
    },
    "of the fork ik_llama.cpp": {
        133: "Q6_0 IQ1_BN IQ2_BN Q8_K64 IQ2_K IQ3_K IQ4_K IQ5_K IQ6_K",
        144: "IQ4_KS IQ2_KS IQ4_KSS Q8_K16 Q8_K32 Q8_KR8 Q8_K128 Q8_KV IQ5_KS",
        153: "IQ2_KT IQ3_KT IQ4_KT IQ3_KS IQ2_KL IQ1_KT",
        159: "Q1_0_G128_R8 PQ2_0_R8 PTQ1_0_R8 TQK6 TQK7 TQ2_T TQP5 TQP6 TQP7 NVFP4_KS",
        202: "Q4_0_R8",
        206: "Q5_0_R4",
        208: "Q8_0_R8",
        210: "Q2_K_R4 Q3_K_R4 Q4_K_R4 Q5_K_R4 Q6_K_R4",
        216: "IQ2_XXS_R4 IQ2_XS_R4 IQ3_XXS_R4 IQ1_S_R4 IQ4_NL_R4 IQ3_S_R4 IQ2_S_R4",
        223: "IQ4_XS_R8",
        229: "IQ1_M_R4 BF16_R16",
        233: "Q6_0_R4",
        335: "IQ2_BN_R4",
        337: "IQ2_K_R4 IQ3_K_R4 IQ4_K_R4 IQ5_K_R4",
        344: "IQ4_KS_R4 IQ4_KS_R16 IQ3_KS_R16 IQ5_KS_R16",
        352: "IQ5_KS_R4 MXFP4_R8 Q2_0_R8",
        396: "Q8_0_R16 Q8_K_R16 Q8_KV_R8 Q8_K_R8",
    },
    "of the fork bitnet.cpp": {36: "I2_S"},
    "of PrismML's fork": {42: "PQ2_0", 142: "PQ2_0 PTQ1_0"},
    "of the TurboQuant fork": {
        42: "TURBO2_0 TURBO3_0 TURBO4_0 TQ3_1S TQ4_1S",
        48: "Q8_CR Q5_CR Q6_CR",
    },
    "of the ROCmFPX fork": {
        100: "Q4_0_ROCMFP4 Q4_0_ROCMFP4_FAST Q6_0_ROCMFPX Q8_0_ROCMFPX Q3_0_ROCMFPX"
    },
}


def foreign_names(number: int) -> str:
    """Each type elsewhere that has this number, and whose it is. Empty for none."""
    return ", or ".join(
        f"{name}, {whose}"
        for whose, runs in _FOREIGN.items()
        for first, names in runs.items()
        for its_number, name in enumerate(names.split(), first)
        if its_number == number
    )
