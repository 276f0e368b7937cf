"""Triton functions that turn floats into FP8 bytes and back.

Codes travel as uint8, because sm80 has no e4m3 type. HARDWARE says that Triton's own conversion rounds once; PACKED
that inline PTX may be used, which Triton's interpreter cannot run.
"""

import triton
import triton.language as tl

from fp8bridge.kernels import scaling

_POWER_OF_TWO, _QUOTIENT = tl.constexpr(scaling.POWER_OF_TWO), tl.constexpr(scaling.QUOTIENT)
_ROUND_UP = tl.constexpr(scaling.ROUND_UP)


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
    if PACKED and E5M2:
        values = tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, 0, 0x1404;  prmt.b32 $1, $2, 0, 0x3424;",  # a code is the upper byte of its fp16
            "=r,=r,r",
            [codes],
            dtype=tl.float16,
            is_pure=True,
            pack=4,
        ).to(dtype)
    elif E5M2:
        values = (codes.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)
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


@triton.jit
def as_float(scale):
    """E8M0 is an fp32's exponent. The first mantissa bit makes 2**-127 of the least, and NaN of the greatest."""
    if scale.dtype == tl.uint8:
        byte = scale.to(tl.int32)
        value = ((byte << 23) | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        value = scale
    return value


@triton.jit
def load_tile(x, r, c, rows, columns, down, across):
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    return tl.load(x + r[:, None].to(tl.int64) * down + c[None, :].to(tl.int64) * across, mask=inside, other=0)


@triton.jit
def load_floats(x, row_scales, r, c, rows, columns, down, across, DTYPE: tl.constexpr, PACKED: tl.constexpr):
    """A tile of a `Deferred`, in fp32."""
    values = load_tile(x, r, c, rows, columns, down, across)
    if row_scales is not None:
        values = decode(values, tl.float16, False, PACKED).to(tl.float32)
        values *= tl.load(row_scales + r, mask=r < rows, other=0)[:, None]
    return values.to(DTYPE).to(tl.float32)


@triton.jit
def factor_and_scale(amax_bits, least_amax, dtype: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr):
    """The factor that `scaled_codes` takes, and the scale."""
    amax = amax_bits.to(tl.float32, bitcast=True)
    amax = tl.where(amax < least_amax, least_amax, amax)
    largest = tl.full(amax.shape, 57344.0 if E5M2 else 448.0, tl.float32)
    if RULE == _QUOTIENT:
        least: tl.constexpr = 2.0**-24 if dtype == tl.float16 else 2.0**-126
        scale = tl.div_rn(amax, largest).to(dtype).to(tl.float32)
        scale = tl.where(scale < least, least, scale).to(tl.float32)
        factor = scale
    elif RULE == _ROUND_UP:
        # The largest code is 1.75 times a power of two, so no division is needed to round `amax / largest` up.
        exponent: tl.constexpr = 15 if E5M2 else 8
        bits = magnitude_bits(amax)
        byte = tl.where(bits < 0x7F800000, ((bits + 0x1FFFFF) >> 23) - exponent, 254)
        byte = tl.where(bits > (exponent << 23) + 0x600001, byte, 0)  # up to there, the quotient rounds to 2**-127
        byte = tl.where(amax_bits > 0x7F800000, 255, byte)
        factor = tl.where(byte == 0, 1.0, as_float(((254 - byte) & 255).to(tl.uint8)))
        scale = byte.to(tl.uint8)
    else:
        factor = tl.div_rn(largest, amax)
        if RULE == _POWER_OF_TWO:
            without_mantissa = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            factor = tl.where(amax_bits > 0x7F800000, factor, without_mantissa)
        scale = tl.div_rn(tl.full(amax.shape, 1.0, tl.float32), factor)
    return factor, scale


@triton.jit
def scaled_codes(values, factor, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr):
    if RULE == _QUOTIENT:
        values, factor = tl.broadcast(values, factor)
        scaled = tl.div_rn(values, factor)
    else:
        scaled = values * factor
    return encode(scaled, E5M2, HARDWARE)
