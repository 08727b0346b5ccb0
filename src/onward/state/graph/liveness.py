"""Which variables a running function may still read or assign, from its bytecode. Pure."""

from __future__ import annotations

import bisect
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_ENDS = frozenset({
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
})  # fmt: skip
_STORES = frozenset({"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_FAST_STORE_FAST"})
_NAMING = frozenset({*dis.haslocal, *dis.hasname, *dis.hasfree})
_OF_ATTRIBUTES = ("_ATTR", "_METHOD")
_BY_TEXT = frozenset({"locals", "globals", "eval", "exec"})


class Future(NamedTuple):
    """What a function may do from one instruction on."""

    reads: frozenset[str] | None
    """The names that it may read before it assigns them, or None if it can reach any name by its text."""
    assigns: frozenset[str]


def nested_in(code: CodeType) -> Iterator[CodeType]:
    for one in code.co_consts:
        if isinstance(one, CodeType):
            yield one
            yield from nested_in(one)


def number_at(instructions: list[dis.Instruction], offset: int) -> int:
    """Returns which of them an offset is in. A frame's may point at the cache behind an instruction."""
    return max(0, bisect.bisect_right(instructions, offset, key=lambda one: one.offset) - 1)


def _names(instruction: dis.Instruction) -> tuple[set[str], set[str]]:
    """Returns those that it reads, and those that it assigns."""
    if instruction.opcode not in _NAMING or instruction.opname.endswith(_OF_ATTRIBUTES):
        return set(), set()
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return {names[1]} - {names[0]}, {names[0]}
    return (set(), set(names)) if instruction.opname in _STORES else (set(names), set())


@functools.lru_cache(256)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns all the names that it reads, and all that it assigns."""
    pairs = list(map(_names, dis.get_instructions(code)))
    return frozenset().union(*(one[0] for one in pairs)), frozenset().union(*(one[1] for one in pairs))


@functools.lru_cache(256)
def future_of(code: CodeType, offset: int) -> Future:
    """Follows every jump and every exception. What an inner function or class mentions may be read at any time."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    at = functools.partial(number_at, instructions)

    def after(number: int) -> Iterator[int]:
        one = instructions[number]
        if one.opname not in _ENDS and number + 1 < len(instructions):
            yield number + 1
        if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
            yield at(one.argval)

    def handlers(number: int) -> list[int]:
        place = instructions[number].offset
        return [at(one.target) for one in bytecode.exception_entries if one.start <= place < one.end]

    # For each instruction that can be reached, the names that are assigned on every way there.
    assigned: dict[int, frozenset[str]] = {at(offset): frozenset()}
    waiting = [at(offset)]
    while waiting:
        before = assigned[number := waiting.pop()]
        ways = [(other, before | _names(instructions[number])[1]) for other in after(number)]
        for other, names in [*ways, *((other, before) for other in handlers(number))]:
            if other not in assigned or not assigned[other] <= names:
                assigned[other] = assigned.get(other, names) & names
                waiting.append(other)
    reads = {name for number, names in assigned.items() for name in _names(instructions[number])[0] - names}
    assigns = {name for number in assigned for name in _names(instructions[number])[1]}
    inner = list(nested_in(code))
    for one in inner:
        reads |= names_in(one)[0] & set(one.co_names)
        assigns |= names_in(one)[1] & {*one.co_freevars, *one.co_names}
    # `vars(args)` is everywhere, and reaches no variable.
    calls = zip(instructions, instructions[1:], instructions[2:], strict=False)
    bare = any(one.argval == "vars" and "LOAD" not in f"{two.opname} {three.opname}" for one, two, three in calls)
    by_text = bare or not _BY_TEXT.isdisjoint(reads)
    return Future(None if by_text else frozenset({*reads, *code.co_cellvars, *code.co_freevars}), frozenset(assigns))
