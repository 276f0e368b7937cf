"""The quick form of `benchmarks/run.py machine_code`: each kernel that was once too slow, and each card."""

import machine_code
import pytest
import torch
from machine_code import Work

pytest.importorskip("triton", reason="Triton is built for Linux only")
from fp8bridge.kernels.gpu import grouped

pytestmark = pytest.mark.sweep

QUICK = [
    (90, Work("Mixtral's experts", "blockwise")),
    (90, Work("Qwen3's experts", "mxfp8")),
    (90, Work("linear", "blockwise")),
]
QUICK += [("gfx942", Work("linear", "blockwise")), ("gfx942", Work("linear", "weight_only", 1))]
QUICK += [("gfx950", Work("Qwen3's experts", "weight_only", 16)), ("gfx950", Work("linear", "rowwise", 1))]


@pytest.mark.parametrize(("card", "work"), QUICK, ids=str)
def test_no_launch_breaks_a_rule(card, work):
    verdicts = machine_code.verdicts(card, work)
    assert verdicts and [each for each in verdicts if each.broken] == []


def test_a_poor_launch_order_is_caught(monkeypatch):
    monkeypatch.setattr(grouped, "_GROUP", 1)
    launches = machine_code.launches(90, Work("Mixtral's experts", "blockwise"))
    assert any("traffic" in machine_code._judged(90, *each).broken for each in launches)


@pytest.mark.parametrize(("card", "instruction"), [("gfx942", "_fp8_fp8"), ("gfx950", "f8")])
def test_instinct_cards_multiply_on_fp8_cores(card, instruction):
    *_, (_, tensors, compiled) = machine_code.launches(card, Work("linear", "rowwise", 1))
    assert tensors[0].dtype == torch.float8_e4m3fn and ("f8E4M3FNUZ" in compiled.asm["ttir"]) == (card == "gfx942")
    assert any("v_mfma" in line and instruction in line for line in compiled.asm["amdgcn"].splitlines())


def test_an_a100_pads_no_token_to_64():
    *_, (launch, _, _) = machine_code.launches(80, Work("linear", "rowwise", 1))
    assert launch.constants["HEIGHT"] == 16
