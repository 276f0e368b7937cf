"""Chooses, among a test's cases, a few in which every two values of its parameters meet at least once."""

import collections
import itertools
import random


def claims(item):
    """Returns the cells of docs/support.md that a test stands for, by its `covers` marks."""
    found = set()
    for mark in item.iter_markers("covers"):
        options = mark.kwargs.get("options") or item.callspec.params["options"]
        found |= {(options["backend"], options["mode"], options["recipe"], way) for way in mark.args}
    return found


def pairs(params):
    """Returns a case's values, alone and in twos. The backend, the mode and the recipe count as parameters."""
    values = {name: value for name, value in params.items() if name != "options"} | params.get("options", {})
    named = [(name, repr(value)) for name, value in sorted(values.items())]
    return {*named, *itertools.combinations(named, 2)}


def choose(covered_by_case, seed):
    """Returns cases that together cover all that any case does, each covering the most of what is still left."""
    cases, chosen = list(covered_by_case), []
    random.Random(seed).shuffle(cases)
    left = set().union(*covered_by_case.values())
    while left:
        chosen.append(max(cases, key=lambda case: len(covered_by_case[case] & left)))
        left -= covered_by_case[chosen[-1]]
    return chosen


def mark(items):
    """Sorts the cases of the tests that are marked `pairwise` into quick ones, sweeps and exhaustive ones."""
    groups = collections.defaultdict(list)
    for each in items:
        is_simulated = bool(each.get_closest_marker("second_device"))
        if each.get_closest_marker("pairwise") and (is_simulated or not each.get_closest_marker("gpu")):
            groups[each.function, is_simulated].append(each)
    for (function, is_simulated), cases in groups.items():
        chosen = choose({each: pairs(each.callspec.params) | claims(each) for each in cases}, function.__name__)
        quick = chosen[: 0 if is_simulated else cases[0].get_closest_marker("pairwise").kwargs["quick"]]
        for each in cases:
            if each not in quick:
                each.add_marker("sweep")
            if each not in chosen:
                each.add_marker("exhaustive")
