"""Compiles the Triton launches of real work for a card, without one, and judges the machine code.

Every kernel must compile, fit the card's shared memory, and spill no register where it spends its time. The rules of
speed are for sm90, and benchmarks/README.md explains them.
"""

import functools
import importlib.util
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import launch_order
import torch
import traffic

import fp8bridge

CARDS = (90, 80, "gfx942", "gfx950")
_TRAINING = ("tensorwise", "rowwise", "blockwise", "mxfp8")
_LAYERS = {
    "linear": functools.partial(traffic.linear, 4096, 14336),
    "Qwen3's experts": functools.partial(traffic.experts, 128, 2048, 768, 8),
    "Mixtral's experts": functools.partial(traffic.experts, 8, 4096, 14336, 2),
}
_MOST_PER_BYTE, _MOST_TRAFFIC = 8, 1.5
_ON_TENSOR_CORES, _SPILL = re.compile(r"[A-Z]*MMA|v_mfma"), re.compile(r"LDL|STL|scratch_")


class Work(NamedTuple):
    layer: str
    recipe: str
    tokens: int = 8192  # which train. Fewer are decoded.

    def __str__(self):
        return f"{'training' if self.tokens == 8192 else f'decoding {self.tokens}'}, {self.layer}, {self.recipe}"


class Verdict(NamedTuple):
    kernel: str
    shared_kb: int
    cost: str
    broken: list


EVERY = [Work(layer, recipe) for layer in _LAYERS for recipe in _TRAINING]
EVERY += [Work(layer, "weight_only", tokens) for layer in _LAYERS for tokens in (1, 16)] + [
    Work("linear", "rowwise", 1)
]


def launches(card, work):
    """Returns each Triton launch of one step, with its tensors and what it was compiled to."""
    from stand_in_gpu import passing_for

    from fp8bridge.kernels.gpu.launch import Launch

    found, trains = [], work.tokens == 8192
    with torch.device("meta"):
        model, inputs = _LAYERS[work.layer](tokens=work.tokens)
    fp8bridge.prepare(model, mode="train" if trains else "inference", recipe=work.recipe)

    def compile_only(launch, *tensors):
        found.append((launch, tensors, launch._through_triton(tensors)))

    with passing_for(card, records=False), mock.patch.object(Launch, "__call__", compile_only):
        out = torch.set_grad_enabled(trains)(model)(*inputs)
        if trains:
            out.backward(torch.empty_like(out))
    return found


def verdicts(card, work):
    return [_judged(card, *each) for each in launches(card, work)]


def _judged(card, launch, tensors, compiled):
    name, constants = launch.kernel.__name__, launch.constants
    code, loops = _instructions(compiled.asm.get("amdgcn") or compiled.asm["cubin"])
    loop = next((each for each in loops if any(map(_ON_TENSOR_CORES.match, each))), None)
    cost, rules = "", {}
    if loop is not None:
        steps = [index for index, each in enumerate(loop) if _ON_TENSOR_CORES.match(each)]
        in_fp8, cost = "E4M3" in loop[steps[0]] or "E5M2" in loop[steps[0]], f"{len(loop) / len(steps):.0f} a step"
        is_late = any(each.startswith("LDG.") for each in loop[steps[-1] :])
        rules["waits"] = is_late or not any(each.startswith("LDGSTS") for each in code)
        rules["rescales"] = in_fp8 and constants["DEPTH"] < 128
    elif name in ("_cast_tiles", "_cast_groups"):
        written = sum(each is not None and each.dtype.is_floating_point and each.itemsize == 1 for each in tensors)
        moved = constants["HEIGHT"] * constants["WIDTH"] * (tensors[0].itemsize + written)
        per_byte = len(code) * 32 * constants["num_warps"] / moved
        cost, rules["busy"] = f"{per_byte:.1f} a byte", per_byte > _MOST_PER_BYTE
    if name in launch_order.KERNELS and card == 90:
        moved, least = launch_order.traffic(launch, tensors)
        is_hidden = moved / traffic.BYTES_PER_SECOND < traffic.work_of(launch, tensors)._replace(bytes=0).seconds() / 2
        cost, rules["traffic"] = (
            f"{cost}; {moved / 1e6:,.0f} MB for {least / 1e6:,.0f}",
            moved > _MOST_TRAFFIC * least and not is_hidden,
        )
    rules = rules if card == 90 else {}
    rules["spills"] = any(map(_SPILL.match, loop or code))
    return Verdict(
        name, compiled.metadata.shared // 1024, cost if card == 90 else "", [rule for rule in rules if rules[rule]]
    )


@functools.cache
def _instructions(binary):
    """Returns the names of a kernel's instructions up to its last exit, and those of each loop, the shortest first."""
    pattern = r"^(\.L\w+):|^\t([a-z]+_\w+)(.*)"
    if isinstance(binary, bytes):
        import triton

        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(binary)
            binary = subprocess.check_output(
                [triton.knobs.nvidia.nvdisasm.path, "--print-code", "-ndf", file.name],
                text=True,
                stderr=subprocess.DEVNULL,
            )
        pattern = r"^(\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)(.*)"
    names, starts, loops, end = [], {}, [], None
    for label, name, operands in re.findall(pattern, binary, re.MULTILINE):
        if label:
            starts[label] = len(names)
            continue
        names.append(name)
        end = len(names) if name == "EXIT" else end
        loops += [names[starts[each] :] for each in re.findall(r"\.L\w+", operands) if each in starts]
    return names[:end], sorted(loops, key=len)


def machine_code(quick):
    columns = ["card  ", "work" + " " * 40, "kernel" + " " * 14, "shared KB", "instructions" + " " * 20, "breaks"]
    yield "The machine code of the Triton kernels, compiled and not run", columns
    if importlib.util.find_spec("triton") is None or quick:  # its quick form is tests/kernel/test_machine_code.py
        return
    broken = 0
    for card in CARDS:
        for work in EVERY:
            for kernel, shared_kb, cost, rules in {str(each): each for each in verdicts(card, work)}.values():
                broken += bool(rules)
                yield f"sm{card}" if card in (80, 90) else card, str(work), kernel, shared_kb, cost, ", ".join(rules)
    assert not broken, f"{broken} rows break a rule"


SUITES = {"machine_code": machine_code}
