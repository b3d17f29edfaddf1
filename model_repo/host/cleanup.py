"""Tell whether Python code is cleaning up: in a `finally` block, or leaving a `with` block.

This reads bytecode and not source, which may be missing or may have been edited since the load.
"""

import dis
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from tercet.model_repo.host.interrupts import await_model, call_model

_MODEL_ENTRIES = (call_model.__code__, await_model.__code__)
_EXITS = ("__exit__", "__aexit__")
_NOT_FINALLY = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH", "WITH_EXCEPT_START"}
_UNWINDING = {"PUSH_EXC_INFO", "POP_EXCEPT", "COPY", "RERAISE"}  # These borrow others' lines.


def in_cleanup(frame: FrameType | None) -> bool:
    """Whether this frame, or one that called it, is cleaning up."""
    while frame is not None and (code := frame.f_code) not in _MODEL_ENTRIES:
        if code.co_name in _EXITS:
            return True
        if code.co_exceptiontable and (lines := finally_lines(code)) and frame.f_lineno in lines:
            return True
        frame = frame.f_back
    return False


@lru_cache(1024)
def finally_lines(code: CodeType) -> frozenset[int]:
    """Return the numbers of the lines that are inside `finally` blocks.

    Python compiles a block once for each way in, and all copies have the same lines. One copy is an
    exception handler, which unlike other handlers neither tests the exception nor discards it.
    """
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    targets = {
        offset: entry.target
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    covered: dict[int | None, list[dis.Instruction]] = defaultdict(list)
    for instruction in instructions:
        covered[targets.get(instruction.offset)].append(instruction)
    # A handler's body is whatever unwinds to the same place as the instruction that opens it.
    bodies = [
        covered[targets[first.offset]][1:]
        for first, second in pairwise(instructions)
        if first.opname == "PUSH_EXC_INFO" and second.opname != "POP_TOP"
    ]
    pending = [
        i for body in bodies if _NOT_FINALLY.isdisjoint(i.opname for i in body) for i in body
    ]
    lines = set()
    while pending:
        instruction = pending.pop()
        pending += covered.pop(instruction.offset, ())  # A nested `try` or `with` has its own body.
        if instruction.opname not in _UNWINDING and instruction.positions:
            lines.add(instruction.positions.lineno or 0)
    return frozenset(lines)
