"""Sums up the notes of a build with -DBATON_TRACE: `baton bench ... | trace.py`. Other lines pass through.

Steps that run the same kernels are one kind. For each kind it prints the step of median length: what each kernel adds
to it, from when the kernel's inputs were ready until the next one's were.
"""

import sys
from collections import defaultdict
from itertools import pairwise

Note = tuple[int, str]


def read_steps() -> list[list[Note]]:
    notes: list[Note] = []
    for line in sys.stdin:
        if line.startswith("trace "):
            _, time, name, blocks = line.split()
            notes.append((int(time), f"{name}:{blocks}"))
        else:
            print(line, end="")
    steps: list[list[Note]] = [[]]
    for note in sorted(notes):
        if note[1].startswith("sample_choose"):
            steps[-1].append(note)
            steps.append([])
        elif steps[-1] or note[1].startswith("embed"):
            steps[-1].append(note)
    return [step for step in steps if step]


def length(step: list[Note]) -> int:
    return step[-1][0] - step[0][0]


def describe(step: list[Note]) -> str:
    costs: dict[str, list[float]] = defaultdict(list)
    for (start, name), (end, following) in pairwise(step):
        costs[f"{name}>{following[:6]}"].append((end - start) / 1000)
    return "  ".join(f"{name} {len(each)}x{sum(each) / len(each):.1f}" for name, each in costs.items())


def main() -> None:
    kinds: dict[tuple[str, ...], list[list[Note]]] = defaultdict(list)
    for step in read_steps():
        kinds[tuple(name for _, name in step)].append(step)
    for steps in kinds.values():
        if len(steps) > 1:
            median = sorted(steps, key=length)[(len(steps) - 1) // 2]
            print(f"\n{length(median) / 1000:.0f} us, {len(steps)} steps: {describe(median)}")


if __name__ == "__main__":
    main()
