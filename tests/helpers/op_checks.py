"""An op on an FP8 weight gives what it gives on the dequantized weight, or an error."""

import gc
import random

import aliasing
import pytest
import torch
from kernel_checks import uneven
from ranks import values
from support import FP8_OUTPUT, data, error, held_bytes
from torch import nn

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8, unpack

ROWS, COLUMNS = 304, 208  # neither is a whole number of blocks
REQUANTIZED = 0.05  # one e4m3 rounding is about 0.027


def float_layer(seed, rows=ROWS, columns=COLUMNS):
    layer = nn.Linear(columns, rows)
    layer.weight.data = uneven(rows, columns, seed)
    return layer


def draw_move(draw, shape):
    dim = draw.randrange(2)
    start = draw.choice((0, 1, 64, 128, draw.randrange(shape[dim]))) % shape[dim]
    length, count = draw.randint(1, shape[dim] - start), draw.randint(1, 4)
    return draw.choice(
        [
            lambda w: w.t(),
            lambda w: w.T.contiguous(),
            lambda w: w.transpose(0, -1).permute(0, 1),
            lambda w: w.narrow(dim, start, length),
            lambda w: w[start::count] if dim == 0 else w[:, start::count],
            lambda w: w.chunk(count, dim)[-1],
            lambda w: w.split([start, shape[dim] - start], dim)[1],
            lambda w: torch.cat([w.narrow(dim, start, length), w], dim),
            lambda w: nn.functional.pad(w, (0, 0, 0, count)),
            lambda w: w.detach().clone(),
        ]
    )


class OpChecks:
    """A test class derives from this. Its `weight` fixture is a function from a seed to an FP8 weight."""

    def test_chains_of_moves_are_exact_and_stay_fp8(self, weight):
        for seed in range(40):
            draw, got = random.Random(seed), weight(seed=seed)
            want = got.dequantize()
            for _ in range(4):
                move = draw_move(draw, want.shape)
                got, want = move(got), move(want)
                assert is_fp8(got) and torch.equal(got.dequantize(), want), seed
            x = data(3, want.shape[1], dtype=want.dtype)
            assert error(nn.functional.linear(x, got), x @ want.t()) < FP8_OUTPUT, seed

    @pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
    def test_reads(self, weight, context):
        got = weight()
        want, index = got.dequantize(), torch.tensor([299, 0, 130])
        reads = [
            lambda w: w[130],
            lambda w: w[:, -1],
            lambda w: w.view(-1),
            lambda w: w.reshape(4, -1, 16),
            lambda w: w.t().reshape(-1),
            lambda w: w[index],
            lambda w: w.index_select(1, index[1:]),
            lambda w: nn.functional.embedding(index[None], w),
            lambda w: w.to(torch.bfloat16),
            lambda w: w.to(torch.int32),
            lambda w: (w * 2 + w).abs(),
            lambda w: w.sum(0),
            lambda w: w.norm(),
            lambda w: w.isfinite().all(),
            lambda w: torch.stack([w, w]),
            lambda w: torch.cat([w, want]),
            lambda w: w @ want.t(),
            lambda w: torch.zeros_like(w),
            lambda w: w.new_zeros(3, COLUMNS).add_(want[:3] + 0.1),
            lambda w: w.t().expand(2, COLUMNS, ROWS),
            lambda w: w.cumsum(0),
            lambda w: w.view(-1)[:5],
            lambda w: w.view(4, -1, COLUMNS).transpose(1, 2) @ want[: ROWS // 4],
            lambda w: w.diagonal(),
            lambda w: w.view(torch.int16),
            lambda w: torch._foreach_mul([w, w[3:]], 2)[1],
            lambda w: torch.tensor(w[:2].tolist(), dtype=w.dtype),
        ]
        with context():
            for position, read in enumerate(reads):
                assert torch.equal(values(read(got)), read(want)), position

    @torch.no_grad()
    def test_writes_reach_the_weight_and_spare_the_rest(self, weight):
        new = (uneven(ROWS, COLUMNS, 7) * 3).to(weight().dtype)

        def assign(w):
            w.data = new.clone()

        def add_to_data(w):
            w.data += new

        def scale_each_chunk(w):
            for chunk in w.data.chunk(3):
                chunk.mul_(4)

        writes = [
            assign,
            add_to_data,
            lambda w: w.copy_(new),
            lambda w: w.mul_(-3),
            lambda w: w.zero_(),
            lambda w: w[5:140].copy_(new[5:140]),
            lambda w: w[128:].copy_(new[128:]),
            lambda w: w[:, 3:50].copy_(new[:, 3:50]),
            lambda w: w.t()[10:20][:, 100:].add_(40),
            lambda w: w[7].fill_(90),
            scale_each_chunk,
            lambda w: w.view(-1).copy_(new.view(-1)),
            lambda w: w.masked_fill_(new > 0, 0),
            lambda w: w.diagonal().fill_(90),
            lambda w: w.view(4, -1, 16).permute(2, 0, 1)[3].add_(40),
            lambda w: torch.mul(new, 2, out=w.data),
            lambda w: torch._foreach_copy_([w.data], [new]) and None,
        ]
        for position, write in enumerate(writes):
            got = weight()
            want, size = got.dequantize(), held_bytes(got)
            returned, wanted = write(got), write(want)
            assert error(got.dequantize(), want) < REQUANTIZED and held_bytes(got) == size, position
            assert wanted is None or error(values(returned), wanted) < REQUANTIZED, position

    @torch.no_grad()
    def test_fp8_into_fp8_is_exact(self, weight):
        target, other, source = (weight(seed=seed) for seed in (0, 1, 2))
        target.copy_(source)
        other.data = source
        assert torch.equal(target.dequantize(), source.dequantize()) and torch.equal(other, source)

    def test_what_cannot_be_done_names_itself_and_the_way_out(self, weight):
        with pytest.raises(fp8bridge.Error, match=r"aten\.t_.*\.dequantize\(\)"):
            weight().data.t_()
        with pytest.raises(fp8bridge.Error, match="outside the tensor"):
            weight()[5:].as_strided((2, 2), (1, 1), 0)
        with pytest.raises(fp8bridge.Error, match="another shape"):
            weight().data = torch.zeros(3)

    def test_a_temporary_inside_a_function_or_a_gradient_is_not_rounded(self, weight):
        got, labels = weight(), data(ROWS, COLUMNS).sign()
        loss, want = nn.functional.hinge_embedding_loss, got.dequantize()
        assert torch.equal(loss(got, labels, reduction="none"), loss(want, labels, reduction="none"))
        gradients = []
        for each in (got, want):
            x = torch.ones_like(want, requires_grad=True)
            gradients += torch.autograd.grad(torch.lerp(x, x.detach() * 2, each).sum(), x)
        assert torch.equal(*gradients)

    @pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
    def test_casting_to_a_float8_dtype_keeps_the_scales(self, weight, dtype):
        original = weight().mul_(1e-4)
        cast = original.to(dtype)
        assert cast.dtype == dtype and torch.equal(cast.to(original.dtype), original)

    def test_a_write_leaves_the_other_blocks_bit_for_bit(self, weight):
        got = weight()
        before = got.dequantize()
        got[:128].mul_(7)
        assert unpack(got).block[0] == 0 or torch.equal(got[128:], before[128:])

    def test_views_copies_pickles_and_writes_alias_as_floats_do(self, weight):
        for seed in range(12):
            aliasing.run_program(weight(seed=seed)[:136, :144].clone(), seed)

    def test_a_slice_knows_its_whole_after_a_garbage_collection(self, weight):
        whole = weight()
        before, part, cycle = whole.dequantize(), whole[1:9], [unpack(whole).codes.untyped_storage()]
        cycle.append(cycle)  # as torch.save leaves behind
        del cycle
        gc.collect(0), gc.collect(1)
        part.zero_()
        assert error(whole.dequantize()[9:], before[9:]) < 0.05 and not whole.dequantize()[1:9].any()

    def test_shared_memory(self, weight):
        assert all(part.is_shared() for part in unpack(weight().share_memory_())[:2])
