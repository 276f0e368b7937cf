"""Turns a file of results, as `make gpu` writes it, into the tables of benchmarks/README.md."""

import argparse
import collections
import json
from pathlib import Path


def append(path, **record):
    """A line of JSON for each result, as it comes, so that a run that is cut short loses nothing."""
    if path:
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def heading(title, columns):
    return f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'|'.join('-' * (len(each) + 2) for each in columns)}|"


def row(cells, columns):
    return f"| {' | '.join(str(cell).ljust(len(column)) for cell, column in zip(cells, columns, strict=True))} |"


def render(records):
    """Of a stage that ran twice, the last run counts."""
    runs, stage = {}, None
    for record in records:
        if "begins" in record:
            runs.pop(stage := record["begins"], None)
        runs.setdefault(stage, []).append(record)
    records = [record for run in runs.values() for record in run]
    lines = list(dict.fromkeys(each["machine"] for each in records if "machine" in each))
    if ended := [each for each in records if "ends" in each]:
        lines.append(heading("Stages", columns := ("stage", "seconds", "outcome", "tests")))
        for each in ended:
            counts = collections.Counter(test["outcome"] for test in runs[each["ends"]] if "test" in test)
            tests = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "-"
            lines.append(row((each["ends"], each["seconds"], each["outcome"], tests), columns))
    tables = collections.defaultdict(list)
    for each in records:
        if "table" in each:
            tables[each["table"], tuple(each["columns"])].append(each["cells"])
    for (title, columns), rows in tables.items():
        lines += [heading(title, columns), *(row(cells, columns) for cells in rows)]
    if failures := [each for each in records if each.get("error")]:
        lines.append("\n## Failures\n")
        lines += [f"- `{each.get('test') or each['step']}`: {each['error'].splitlines()[0]}" for each in failures]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    try:
        records = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path} as the lines of JSON that `make gpu` writes: {error}")
    print(render(records))


if __name__ == "__main__":
    main()
