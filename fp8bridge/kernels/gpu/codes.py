"""Triton functions that turn floats into FP8 bytes and back.

Codes always travel as uint8, because sm80 has no e4m3 type. HARDWARE says that the GPU converts FP8 itself; PACKED that
inline PTX may be used, which Triton's interpreter cannot run.
"""

import triton
import triton.language as tl


@triton.jit
def magnitude_bits(x):
    """Their integer maximum is an amax that keeps NaN, which a float maximum would drop."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def encode(x, E5M2: tl.constexpr, HARDWARE: tl.constexpr):
    """Rounds fp32 to the nearest even code, saturating."""
    if HARDWARE:
        codes = x.to(tl.float8e5 if E5M2 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        dropped: tl.constexpr = 21 if E5M2 else 20
        bias: tl.constexpr = 15 if E5M2 else 7
        magnitude = magnitude_bits(x)
        clamped = tl.minimum(magnitude, 0x47600000 if E5M2 else 0x43E00000)
        normal = (clamped - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + ((clamped >> dropped) & 1)) >> dropped
        # Adding a number whose last place is one subnormal step makes the adder do the rounding.
        offset = clamped.to(tl.float32, bitcast=True) + (128.0 if E5M2 else 16384.0)
        subnormal = offset.to(tl.int32, bitcast=True) & 0x7F
        code = tl.where(magnitude > 0x7F800000, 0x7F, tl.where(clamped < ((128 - bias) << 23), subnormal, normal))
        codes = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def decode(codes, dtype: tl.constexpr, E5M2: tl.constexpr, PACKED: tl.constexpr):
    """Exact for every finite code. It reads e4m3's NaN as 480."""
    if E5M2:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(dtype)
    elif PACKED and dtype == tl.bfloat16:
        # Sign-extended and shifted, a code is a bf16 worth 2**-120 of its value.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, gain, zero;
            prmt.b32 low, $2, 0, 0x9180;  prmt.b32 high, $2, 0, 0xB3A2;
            shl.b32 low, low, 4;  shl.b32 high, high, 4;
            and.b32 low, low, 0x87F087F0;  and.b32 high, high, 0x87F087F0;
            mov.b32 gain, 0x7B807B80;  mov.b32 zero, 0x80008000;
            fma.rn.bf16x2 $0, low, gain, zero;  fma.rn.bf16x2 $1, high, gain, zero;
            }""",
            "=r,=r,r",
            [codes],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    elif PACKED:
        # The same for fp16, where it is worth 1/256.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, gain;
            prmt.b32 low, $2, 0, 0x9180;  prmt.b32 high, $2, 0, 0xB3A2;
            shl.b32 low, low, 7;  shl.b32 high, high, 7;
            and.b32 low, low, 0xBF80BF80;  and.b32 high, high, 0xBF80BF80;
            mov.b32 gain, 0x5C005C00;
            mul.rn.f16x2 $0, low, gain;  mul.rn.f16x2 $1, high, gain;
            }""",
            "=r,=r,r",
            [codes],
            dtype=tl.float16,
            is_pure=True,
            pack=4,
        ).to(dtype)
    else:
        wide = codes.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        values = (half * 256.0).to(dtype)
    return values
