"""`fp8bridge doctor`: what is installed, whether the kernels are right here, and what the patches do."""

import contextlib
import json
import platform
import sys
import warnings
from typing import Any

import torch

from fp8bridge import kernels, patches, tables
from fp8bridge.cli import self_check
from fp8bridge.patches.tested_versions import IMPORT_NAMES, PACKAGES, STACKS
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.versions import VERSION, installed


def main(as_json: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():  # some packages print as they are imported
        warnings.simplefilter("ignore")
        findings = examine()
    print(json.dumps(findings, indent=2) if as_json else _text(findings))
    return int(any(device["differences"] for device in findings["devices"]))


def examine() -> dict[str, Any]:
    patches.patch()
    packages = [_package(name) for name in PACKAGES]
    present = [(index, each["version"].partition("+")[0]) for index, each in enumerate(packages) if each["version"]]
    stacks = [name for name, versions in STACKS.items() if all(versions[index] == own for index, own in present)]
    return {
        "fp8bridge": VERSION,
        "python": platform.python_version(),
        "packages": packages,
        "stack": stacks[0] if stacks else None,
        "devices": [
            _device(torch.device(kind)) for kind in (("cuda", "cpu") if torch.cuda.is_available() else ("cpu",))
        ],
        "patches": [
            {
                "name": each.name,
                **dict(zip(("state", "problem"), patches.state_of(each), strict=True)),
                "cures": "\n".join(each.errors),
            }
            for each in patches.REGISTRY.values()
        ],
    }


def _package(name: str) -> dict[str, Any]:
    version, tested = installed(name), {versions[PACKAGES.index(name)] for versions in STACKS.values()}
    return {
        "name": name,
        "version": version,
        "tested": version and version.partition("+")[0] in tested,
        "problem": version and patches.import_failure(IMPORT_NAMES.get(name, name)),
    }


def _device(device: torch.device) -> dict[str, Any]:
    return {
        "name": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU ({platform.machine()})",
        "kernels": kernels.choose(device, STORAGE["tensorwise"].activation, STORAGE["tensorwise"].weight).name,
        "differences": self_check.differences(device),
    }


def _text(findings: dict[str, Any]) -> str:
    versions = [(each["name"], each["version"] or "not installed", _finding(each)) for each in findings["packages"]]
    states = [(each["name"], each["state"], each["cures"].partition("\n")[0]) for each in findings["patches"]]
    packages = tables.Table(("package", "version", "finding"), versions)
    cures = tables.Table(("patch", "state", "cures"), states)
    lines = [
        f"Tested together as the stack {findings['stack']}."
        if findings["stack"]
        else "No tested stack has this combination.",
        "",
    ]
    for device in findings["devices"]:
        verdict = (
            "THEY DIFFER FROM THE REFERENCE, so do not use them"
            if device["differences"]
            else "they match the reference"
        )
        lines += [
            f"{device['name']}: kernels {device['kernels']}; {verdict}.",
            *(f"  {each}" for each in device["differences"]),
        ]
    problems = {each["problem"]: None for each in findings["patches"] if each["problem"]}
    title = f"fp8bridge {findings['fp8bridge']}, Python {findings['python']}"
    return tables.text(title, "", packages, "", *lines, "", cures, *(f"Cannot apply: {each}" for each in problems))


def _finding(package: dict[str, Any]) -> str:
    if not package["version"]:
        return ""
    return str(package["problem"] or ("tested" if package["tested"] else "not in the test matrix"))
