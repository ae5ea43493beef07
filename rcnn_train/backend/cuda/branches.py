"""Assigns a network's steps to parallel branches, such as one for each level of the FPN and the RPN."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_BRANCHES = 6


class Assignment(NamedTuple):
    branch: int
    awaited: tuple[str, ...]
    """The step's inputs that another branch computes."""
    released: tuple[str, ...]
    """The values whose memory the branch may reuse after the step."""


def assign_branches(
    steps: Sequence[tuple[Sequence[str], str]], max_branches: int = MAX_BRANCHES
) -> list[Assignment]:
    """An assignment for each (inputs, output) step. Branch 0 has the first; the others fork from it."""
    branches: dict[str, int] = {}
    last_outputs: dict[int, str] = {}
    for inputs, output in steps:
        sources = [branches[name] for name in inputs if name in branches]
        # A step extends a branch that ends with one of its inputs. Otherwise it starts a new one.
        extendable = [branch for branch in sources if last_outputs[branch] in inputs]
        is_new = bool(sources) and len(last_outputs) < max_branches
        branch = min(extendable, default=len(last_outputs) if is_new else min(sources, default=0))
        branches[output], last_outputs[branch] = branch, output

    # Memory is reused in the order of its own stream, so what another branch reads stays to the end.
    shared = {name for inputs, output in steps for name in inputs if branches.get(name) != branches[output]}
    last_readers = {name: output for inputs, output in steps for name in inputs if name not in shared}
    return [
        Assignment(
            branches[output],
            tuple(
                name
                for name in dict.fromkeys(inputs)
                if branches.get(name, branches[output]) != branches[output]
            ),
            tuple(name for name in dict.fromkeys(inputs) if last_readers.get(name) == output),
        )
        for inputs, output in steps
    ]
