"""Chooses, among the cases of a file's tests, a few in which every two values of parameters meet at least once.

Which test runs counts as a parameter too. So each test meets each of its values, and two values meet in some test.
"""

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


def pairs(item):
    """Returns a case's values in twos. The backend, the mode and the recipe count as parameters."""
    values = item.callspec.params | {"test": item.originalname}
    values |= values.pop("options", {})
    return set(itertools.combinations([(name, repr(value)) for name, value in sorted(values.items())], 2))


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
            groups[each.path.name, is_simulated].append(each)
    for (file, is_simulated), cases in groups.items():
        chosen = choose({each: pairs(each) | claims(each) for each in cases}, file)
        for each in cases:
            of_its_test = [other for other in chosen if other.function is each.function]
            if is_simulated or each not in of_its_test[: each.get_closest_marker("pairwise").kwargs["quick"]]:
                each.add_marker("sweep")
            if each not in chosen:
                each.add_marker("exhaustive")
