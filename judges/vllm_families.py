"""Has vLLM's own classes load our `convert` and `export` of each family that both vLLM and transformers have.

    python judges/vllm_families.py VLLM_PYTHON NEWEST [ARCHITECTURE...]

NEWEST is a folder with the newest official wheel, whose Python code runs over the CPU build. Each family's float folder
is the control. Where that loads, a default output must load too, and any other must load or warn of vLLM.
"""

import collections
import concurrent.futures
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import tiny_models
import transformers
from safetensors.torch import load_file

import fp8bridge

# By name: the recipe, and the format.
OUTPUTS = {"default": ("rowwise", None), "blockwise": ("blockwise", None), "fp8": ("blockwise", "fp8")}


class Vllm:
    """A process that judges folders. Folders with the same config, names, shapes and dtypes are judged once."""

    def __init__(self, python, path):
        self.python, self.environment = python, os.environ | {"PYTHONPATH": path}
        self.version = self.ask("import vllm; print(vllm.__version__)")
        self.architectures = self.ask("import vllm; print(*vllm.ModelRegistry.get_supported_archs())").split()
        command = [python, "-P", Path(__file__).with_name("vllm_loader.py")]
        log = None if os.environ.get("SHOW_VLLM") else subprocess.DEVNULL
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        self.process = subprocess.Popen(command, env=self.environment, text=True, **pipes)
        self.verdicts = {}

    def ask(self, code):
        answer = subprocess.run([self.python, "-P", "-c", code], env=self.environment, text=True, capture_output=True)
        answer.check_returncode()
        return answer.stdout.splitlines()[-1]

    def verdict(self, folder):
        tensors = {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}
        config = json.dumps(json.loads((folder / "config.json").read_text()), sort_keys=True)
        form = hash((config, *sorted((key, str(each.dtype), each.shape) for key, each in tensors.items())))
        if form not in self.verdicts:
            print(folder, file=self.process.stdin, flush=True)
            self.verdicts[form] = json.loads(next(line for line in self.process.stdout if line.startswith("{")))
        return self.verdicts[form]

    def faults(self, source, outputs):
        """Returns what is wrong with each output that does not load as its source does, or the source's own error."""
        if "error" in (control := self.verdict(source)):
            return control["error"]
        return {name: fault for name, folder in outputs.items() if (fault := news(self.verdict(folder), control))}


def news(verdict, control):
    """Returns what an FP8 folder's verdict has beyond that of its source."""
    if "error" in verdict:
        return verdict["error"]
    for kind, names in verdict.items():
        known = {name.rpartition(".")[0] for name in control[kind]}
        # vLLM has these for every attention layer of a quantized model, and takes 1 for those that a file lacks.
        others = (name for name in names if not re.search(r"\.([qkv]|prob)_(scale|zero_point)$", name))
        if new := [name for name in others if name.rpartition(".")[0] not in known]:
            return f"{kind}: {', '.join(new[:3])}"
    return None


def write_outputs(cls, source):
    """Returns the folders by name, and the warnings that each gave of vLLM. One that is refused is left out."""

    def export(target, recipe, format):
        model = fp8bridge.prepare(cls.from_pretrained(source), mode="inference", recipe=recipe)
        fp8bridge.export(model, target, format)

    def convert(target, recipe, format):
        fp8bridge.convert(source, target, recipe=recipe, format=format)

    folders, warned, refusals = {}, set(), {}
    for output, (recipe, format) in OUTPUTS.items():
        for write in (convert, export):
            target = source.with_name(name := f"{output} {write.__name__}")
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                try:
                    write(target, recipe, format)
                except fp8bridge.Error as error:
                    refusals[name] = str(error)
                    continue
            folders[name] = target
            if any("vLLM cannot load" in str(each.message) for each in said):
                warned.add(name)
    return folders, warned, refusals


def judge(architecture, engines, pool):
    """Returns a family's outcome for each engine, and prints each fault."""
    with tempfile.TemporaryDirectory() as root:
        source = Path(root, "source")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            try:
                cls = tiny_models.save(architecture, source)
            except Exception as error:
                print(architecture, f"does not build: {error!r:.150}", file=sys.__stdout__, flush=True)
                return ["does not build at a tiny size"] * len(engines)
            controls = list(pool.map(lambda each: each.verdict(source), engines))
            loads = any("error" not in each for each in controls)
            folders, warned, refusals = write_outputs(cls, source) if loads else ({}, (), {})
        found = list(pool.map(lambda each: each.faults(source, folders), engines))
    outcomes = []
    for engine, faults in zip(engines, found, strict=True):
        if isinstance(faults, str):
            print(architecture, engine.version, f"control: {faults:.150}", flush=True)
            outcomes.append("vLLM does not load the tiny float model")
            continue
        for name, fault in faults.items():
            print(architecture, engine.version, name, "(warned)" if name in warned else "FAULT", fault, flush=True)
        if any(name.startswith("default") or name not in warned for name in faults):
            outcomes.append("FAULT")
        elif "default convert" in refusals:
            outcomes.append("refused, because no layer could be FP8")
        else:
            outcomes.append("loads whole, but for an output that warns of vLLM" if faults else "loads whole")
    return outcomes


def main(python, newest, *wanted):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        engines = list(pool.map(lambda path: Vllm(python, path), ("", os.path.abspath(newest))))
        by_family = {}
        for name in wanted or engines[-1].architectures:
            if hasattr(getattr(transformers, name, None), "config_class"):
                by_family.setdefault(getattr(transformers, name).config_class.model_type, name)
        outcomes = {family: judge(name, engines, pool) for family, name in sorted(by_family.items())}
    for index, engine in enumerate(engines):
        print(f"\nvLLM {engine.version}, {len(outcomes)} families")
        members = collections.defaultdict(list)
        for family, each in outcomes.items():
            members[each[index]].append(family)
        for outcome, names in members.items():
            print(f"{len(names):4} {outcome}: {', '.join(names)}")
    return any("FAULT" in each for each in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
