"""Carrying out a request, with the patches that its result needs."""

from torch import nn

from fp8bridge import patches
from fp8bridge.formats import state_dicts
from fp8bridge.parallel import ep
from fp8bridge.parallel.fsdp import gather_training
from fp8bridge.patches.accelerate import offloaded
from fp8bridge.planning import applying, deciding
from fp8bridge.planning.plan import Plan
from fp8bridge.planning.request import Request


def planned(model: nn.Module, request: Request) -> Plan:
    patches.enable_before_import(request.backend)

    def check(plan: Plan) -> None:
        offloaded.check(model, plan.convert if plan.scheme.mode == "inference" else [])

    return deciding.agreed(model, request, patches.needed, check)


def apply(model: nn.Module, plan: Plan) -> None:
    patches.enable_for(plan.scheme.backend, plan.scheme.mode, bool(plan.sharding.ep_styles) or ep.is_in(model))
    applying.apply(model, plan, patches.Need(plan.needs) if plan.needs else None)
    if plan.scheme.mode == "inference":
        offloaded.store(model, plan.convert)
        state_dicts.watch(model)
    if plan.scheme.mode == "train" and patches.gathers_fp8():
        gather_training.connect(model)
