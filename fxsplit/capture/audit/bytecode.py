"""What each line of a function names, and where it catches errors, read from its bytecode.

Only facts that hold across Python's versions are used: which instructions take names, and their source lines.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from types import CodeType

Instructions = Sequence[dis.Instruction]

#: With these, a line can assign an attribute that it does not name.
SETTERS = frozenset({"setattr", "delattr", "vars", "__dict__", "__setattr__", "__delattr__"})
#: Errors that no op raises because of its operands' values.
_ABOUT_PYTHON = {"ImportError", "ModuleNotFoundError", "AttributeError", "KeyError", "NameError", "TypeError"}
_CONTAINERS = {"list", "tuple", "dict", "set", "str"}
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_CALLS = ("PRECALL", "CALL")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


@dataclass(frozen=True)
class TypeTest:
    """A question about a value's type, to which a fake tensor or a symbolic size may give another answer.

    Attributes:
        is_exact: Whether it is ``type(x)`` or ``x.__class__``, rather than ``isinstance`` or a class pattern.
        subject: A variable and then its attributes; empty for any other expression.
        is_identity: Whether it is ``is``, to which an int may answer yes. ``subject`` is then the right side.
    """

    is_exact: bool
    subject: tuple[str, ...]
    is_identity: bool = False


@dataclass(frozen=True)
class Line:
    """
    Attributes:
        attributes: Those that it reads or writes, on any object. Strings count, as in ``getattr(x, "scale")``.
        assigned: The attributes and globals that it assigns or deletes.
        imports: Module names, with a leading dot for each level of a relative import.
        loops: Whether it jumps back.
        asserts: Whether it is part of a call such as ``torch._assert(condition, message)``.
    """

    globals: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    imports: tuple[str, ...] = ()
    type_tests: tuple[TypeTest, ...] = ()
    loops: bool = False
    asserts: bool = False


@functools.lru_cache(maxsize=8192)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    by_line: dict[int | None, list[dis.Instruction]] = defaultdict(list)
    for each in _instructions(code):
        by_line[each.positions and each.positions.lineno].append(each)
    asserting = {
        line
        for instructions in by_line.values()
        if any(each.opcode in dis.hasname and each.argval in ("_assert", "_check") for each in instructions)
        for each in instructions
        if each.opname in _CALLS and each.positions and each.positions.lineno and each.positions.end_lineno
        for line in range(each.positions.lineno, each.positions.end_lineno + 1)
    }
    return {number: _line(instructions, number in asserting) for number, instructions in by_line.items()}


@functools.lru_cache(maxsize=8192)
def catching_ranges(code: CodeType) -> tuple[range, ...]:
    """The offsets at which an ``except`` clause of this function could catch an op's error."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    instructions = _instructions(code) if entries else []

    def is_caught(offset: int, visited: tuple[int, ...] = ()) -> bool:
        target = next((entry.target for entry in entries if entry.start <= offset < entry.end), None)
        if target is None or target in visited:
            return False
        # What a handler does not catch goes on to the handler around it.
        return _catches([each for each in instructions if each.offset >= target]) or is_caught(
            target, (*visited, target)
        )

    return tuple(range(entry.start, entry.end) for entry in entries if is_caught(entry.start))


def returns_only_nothing(code: CodeType) -> bool:
    """Whether every ``return`` gives a constant None or False, as an ``__exit__`` that lets errors pass does."""
    returns = (pair for pair in pairwise(_instructions(code)) if pair[1].opname in ("RETURN_VALUE", "RETURN_CONST"))
    values = (last if last.opname == "RETURN_CONST" else before for before, last in returns)
    return all(each.opcode in dis.hasconst and not each.argval for each in values)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL", "NOP")]


def _line(instructions: Instructions, asserts: bool) -> Line:
    named = [each for each in instructions if each.opcode in dis.hasname and each.opname != "IMPORT_NAME"]
    variables = [each for each in named if each.opname.endswith(("_GLOBAL", "_GLOBALS", "_NAME"))]
    strings = (each.argval for each in instructions if each.opcode in dis.hasconst and isinstance(each.argval, str))
    return Line(
        globals=frozenset(each.argval for each in variables),
        attributes=frozenset([*(each.argval for each in named if each not in variables), *strings]),
        assigned=frozenset(each.argval for each in named if each.opname.startswith(("STORE", "DELETE"))),
        imports=tuple(
            "." * level.argval + each.argval
            for level, each in zip(instructions, instructions[2:], strict=False)
            if each.opname == "IMPORT_NAME"
        ),
        type_tests=tuple(_type_tests(instructions)),
        loops=any("BACKWARD" in each.opname for each in instructions),
        asserts=asserts,
    )


def _type_tests(line: Instructions) -> Iterator[TypeTest]:
    # A variable that the line itself assigns does not have its value yet when the line begins.
    stores = (each.argval for each in line if each.opname.startswith("STORE"))
    assigned = {name for value in stores for name in (value if isinstance(value, tuple) else (value,))}
    asks_for_number = any(each.argval in ("int", "float", "bool", "Number", "Integral", "Real") for each in line)
    for index, each in enumerate(line):
        rest, test = line[index + 1 :], None
        if each.opname == "LOAD_GLOBAL" and each.argval == "type":
            after_call = rest[next((at for at, later in enumerate(rest) if later.opname == "CALL"), len(rest)) + 1 :]
            if not _is_compared_with_containers(after_call):
                test = TypeTest(True, _path(rest, until=_CALLS))
        elif each.opname == "LOAD_ATTR" and each.argval == "__class__":
            test = TypeTest(True, _path_at_end(line[:index]))
        elif each.opname == "IS_OP" and index and not _is_singleton(line[index - 1]):
            test = TypeTest(False, _path_at_end(line[:index]), is_identity=True)
        elif each.opname == "IS_OP" and index and type(line[index - 1].argval) is bool:
            # A comparison of symbolic sizes is neither True nor False.
            test = TypeTest(False, _path_at_end(line[: index - 1]))
        elif asks_for_number and each.opname == "LOAD_GLOBAL" and each.argval == "isinstance":
            test = TypeTest(False, _path(rest, until=("LOAD_GLOBAL",)))
        elif asks_for_number and each.opname == "MATCH_CLASS":
            test = TypeTest(False, ())
        if test and not _ends_in_raise(rest):
            yield replace(test, subject=()) if assigned.intersection(test.subject) else test


def _path(instructions: Instructions, until: tuple[str, ...]) -> tuple[str, ...]:
    """The variable and attributes that ``instructions`` load, if one of ``until``, or nothing, comes next."""
    if not instructions or not instructions[0].opname.startswith(_VARIABLES) or type(instructions[0].argval) is not str:
        return ()
    path = [instructions[0], *takewhile(lambda each: each.opname == "LOAD_ATTR", instructions[1:])]
    following = instructions[len(path) :]
    is_whole = following[0].opname in until if following else not until
    return tuple(each.argval for each in path) if is_whole else ()


def _path_at_end(instructions: Instructions) -> tuple[str, ...]:
    start = max((at for at, each in enumerate(instructions) if each.opname != "LOAD_ATTR"), default=0)
    return _path(instructions[start:], until=())


def _is_singleton(load: dis.Instruction) -> bool:
    return load.opcode in dis.hasconst and type(load.argval) in (type(None), bool, type(...))


def _is_compared_with_containers(rest: Instructions) -> bool:
    operand = list(takewhile(lambda each: each.opname not in _COMPARISONS, rest))
    return 0 < len(operand) < len(rest) and all(
        each.opname.startswith("BUILD_") or (each.opname == "LOAD_GLOBAL" and each.argval in _CONTAINERS)
        for each in operand
    )


def _ends_in_raise(rest: Instructions) -> bool:
    """Whether this is the message of an ``assert`` or a ``raise``."""
    ends = (each.opname for each in rest if each.opname.startswith(("RAISE", "RETURN")) or "JUMP" in each.opname)
    return next(ends, "") == "RAISE_VARARGS"


def _catches(handler: Instructions) -> bool:
    """Whether a handler is a series of ``except`` clauses, not all for errors about Python itself."""
    if handler[0].opname != "PUSH_EXC_INFO":
        return False
    clause = handler[1:]
    while clause[0].opname != "POP_TOP":  # A bare `except` begins so.
        classes = list(takewhile(lambda each: each.opname.startswith(("LOAD_", "BUILD_")), clause))
        if clause[len(classes)].opname != "CHECK_EXC_MATCH":
            # A `with`, a `finally` or the end of the clauses; or else a computed class, or an `except*`.
            block = takewhile(lambda each: each.opname not in ("RERAISE", "PUSH_EXC_INFO"), clause)
            return any(each.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") for each in block)
        if any(each.argval not in _ABOUT_PYTHON for each in classes if each.opname.startswith("LOAD_")):
            return True
        next_clause = next(each.argval for each in clause if "JUMP" in each.opname)
        clause = [each for each in handler if each.offset >= next_clause]
    return True
