"""`MXTensor`, torchao's MXFP8 weight from 0.18 on."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torchao.prototype.mx_formats import mx_tensor as upstream
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization.quantize_.common import KernelPreference

from fp8bridge._torch.dispatch import shell
from fp8bridge.adapters.protocol import Site
from fp8bridge.adapters.torchao.weights import PER_SHARD, WeightWrapper
from fp8bridge.errors import Error
from fp8bridge.kernels import devices, swizzle
from fp8bridge.kernels.scaling import E4M3, E8M0, MX, MX_WIDTH, PER_GROUP, Scaled, block_count, round_up
from fp8bridge.tensor import rounding, writes
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.wrappers import WRAPPERS

MXTensor = upstream.MXTensor
# Weights that share their codes must go on sharing their scales when those change order.
_unswizzled = WeakIdKeyDictionary()  # by the storage of the swizzled ones
_being_pickled: "weakref.WeakValueDictionary[tuple[Any, ...], Tensor]" = weakref.WeakValueDictionary()


def check_rounding(mode: Any) -> None:
    if mode is not ScaleCalculationMode.RCEIL:
        raise Error(f"MXFP8 scales are rounded up here, and the config asks for {mode.name}. Use RCEIL, its default.")


def fallback_reason(preference: Any, site: Site) -> str | None:
    """Why torchao's own MX kernels cannot run, in training or on a stored weight."""
    if preference is not KernelPreference.EMULATED:
        if not devices.has_mx_scaling(site.device):
            return "torchao's MXFP8 kernels need an NVIDIA GPU from sm100 on"
        if site.dtype != torch.bfloat16:
            return "torchao's MXFP8 kernels need bfloat16"
    if site.dtype == torch.float16:
        return "torchao's MXFP8 cast does not take float16"
    if site.stored is not None and (site.shape[0] % MX_WIDTH or site.shape[1] % MX_WIDTH):
        return f"torchao's MXFP8 kernels need widths that are multiples of {MX_WIDTH}"
    is_cut = site.tp_dim is not None and block_count(site.shape[site.tp_dim], site.tp_size) % MX_WIDTH
    return PER_SHARD if is_cut else None


def quantize(weight: Tensor, config: Any) -> Tensor:
    """Our cast gives torchao's codes, for any width and dtype."""
    preference = config.kernel_preference
    settings = upstream.QuantizeTensorToMXKwargs(E4M3, MX_WIDTH, config.scaling_mode, preference, True)
    return _packed(rounding.quantize(weight, MX), weight.dtype, settings)


def _packed(matrix: Scaled, dtype: torch.dtype, settings: Any) -> Tensor:
    """A block that has been cut is kept as a pair, which torchao's own code fails on and so cannot misread."""
    codes, scale, block = matrix
    size = MX_WIDTH if sorted(block) == sorted(PER_GROUP) and codes.numel() > 1 else block
    scale = scale.view(torch.float8_e8m0fnu)
    made = MXTensor(codes, scale, codes.dtype, size, dtype, settings.kernel_preference, settings, False)
    out: Tensor = shell(MXTensor, codes.shape, None, dtype, codes.device)  # without the strides of the codes
    vars(out).update(vars(made))
    return out


def _unswizzle(tensor: Any) -> None:
    """For good: a slice or a shard must be a view of the scales. torchao's matmul takes them in either order."""
    is_turned = tensor.qdata.stride(0) < tensor.qdata.stride(1)
    codes, scale = (tensor.qdata.t(), tensor.scale.t()) if is_turned else (tensor.qdata, tensor.scale)
    known, place = _unswizzled.setdefault(scale.untyped_storage(), {}), (scale.storage_offset(), *codes.shape)
    if place not in known:
        with torch.inference_mode(scale.is_inference()):
            known[place] = swizzle.unswizzled(scale.view(E8M0), len(codes), codes.shape[1] // MX_WIDTH).clone()
    plain = known[place].view(scale.dtype)
    tensor.scale, tensor.is_swizzled_scales = plain.t() if is_turned else plain, False


class _MXTensorWrapper(WeightWrapper):
    def holds(self, tensor: Any) -> bool:
        """Not MXFP4, other roundings, or the operands that torchao makes on its way to a matmul."""
        settings = tensor.act_quant_kwargs
        if (
            not isinstance(settings, upstream.QuantizeTensorToMXKwargs)
            or tensor.qdata.dim() != 2
            or tensor.elem_dtype != E4M3
        ):
            return False
        return bool(settings.block_size == MX_WIDTH and settings.scaling_mode is ScaleCalculationMode.RCEIL)

    def unpack(self, tensor: Any) -> Scaled:
        if tensor.is_swizzled_scales:
            _unswizzle(tensor)
        codes, scale, block = tensor.qdata, tensor.scale.view(E8M0), tensor.block_size
        if block == MX_WIDTH:
            is_upright = scale.shape == (codes.shape[0], block_count(codes.shape[1], MX_WIDTH))
            block = PER_GROUP if is_upright else (MX_WIDTH, 1)
        return Scaled(codes, scale, block)

    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        return _packed(matrix, dtype, like.act_quant_kwargs)

    def pickled_state(self, tensor: Any) -> dict[str, Any]:
        """A whole weight is saved swizzled, as `quantize_` makes it, or torchao could not copy from it."""
        state = super().pickled_state(tensor)
        if not self.holds(tensor) or tensor.block_size != MX_WIDTH or not tensor.act_quant_kwargs.is_swizzled_scales:
            return state
        matrix = self.unpack(tensor)
        codes, scale, _ = matrix if matrix.block == PER_GROUP else matrix.t()
        if writes.origin_of(matrix) is not None or not codes.is_contiguous() or codes.shape[1] % MX_WIDTH:
            return state
        new = swizzle.swizzled(scale).view(-1, round_up(scale.shape[1], 4) * 4).view(tensor.scale.dtype)
        with torch.inference_mode():
            shared = _being_pickled.setdefault((scale.device, scale.data_ptr(), *scale.shape), new).copy_(new)
        return state | {"scale": shared if matrix.block == PER_GROUP else shared.t(), "is_swizzled_scales": True}

    def pack_stack(self, matrix: Scaled, like: Any, shape: Sequence[int]) -> Tensor:
        """Experts run on our grouped kernels, and torchao has no MX stack that shards."""
        return Fp8Tensor(matrix, STORAGE["mxfp8"], like.dtype, shape)

    def recipe(self, tensor: Any) -> StorageRecipe:
        return STORAGE["mxfp8"]

    def multiply(self, x: Tensor, tensor: Any, transposed: bool, bias: Tensor | None, split: Split | None) -> Tensor:
        matrix = self.unpack(tensor).t() if transposed else self.unpack(tensor)
        site = Site(x.device, x.dtype, (matrix.codes.shape[0], matrix.codes.shape[1]), stored=MX)
        is_plain = matrix.block == PER_GROUP and matrix.codes.is_contiguous() and matrix.scale.is_contiguous()
        is_cut = split is not None and split.shares(PER_GROUP)
        if is_cut or not (is_plain and x.numel()) or fallback_reason(tensor.kernel_preference, site):
            return super().multiply(x, tensor, transposed, bias, split)
        op = torch.ops.aten.mm.default if bias is None else torch.ops.aten.addmm.default
        # Operands without settings, which stay torchao's own all the way.
        how, (codes, scale, _) = {"kernel_preference": tensor.kernel_preference}, matrix.t()
        left = MXTensor.to_mx(x.contiguous(), E4M3, MX_WIDTH, ScaleCalculationMode.RCEIL, **how)
        right = MXTensor.from_qdata_and_scales(codes, scale.view(torch.float8_e8m0fnu), x.dtype, **how)
        out: Tensor = upstream._addmm_mx_dispatch(left, right, op, None if bias is None else bias.to(x.dtype))
        return out


WRAPPERS[MXTensor] = _MXTensorWrapper()
