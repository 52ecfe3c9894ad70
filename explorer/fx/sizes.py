"""The dynamic sizes of an exported program: their ranges, and the guards that export put on them.

A guard is a condition that tracing relied on. `program.module()` checks each, and ExecuTorch none.
Everything here works on plain integers, since evaluating a symbolic size would add a guard.
"""

import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from explorer.fx import nodes
from explorer.fx.programs import user_inputs
from explorer.record.graph import Frame

# A value for each symbol, by its name.
Point = dict[str, int]
# The minimum and maximum that the caller declared, by an input's position and axis.
Declared = Mapping[tuple[int, int | None], tuple[int | None, int | None]]
# By shape environment: the model's line behind each guard, where the export was seen.
GUARD_FRAMES: weakref.WeakKeyDictionary[Any, dict[Any, Frame]] = weakref.WeakKeyDictionary()

_SYMBOL = re.compile(r"\b[su]\d+\b")
_SOURCE = re.compile(r"L((?:\[[^\]]*\])+)(?:\.size\(\)\[(\d+)\])?")
_DYNAMO_PLACE = re.compile(r"# (.+):(\d+) in (\S+)$")


@dataclass(frozen=True)
class Symbol:
    """One degree of freedom of the inputs' sizes.

    Attributes:
        axis, length: The first axis that it sets, such as `x.shape[0]`, and that one's formula.
        low, high: The range that the caller declared; or without `is_declared`, export's own.
        bound: The largest value that the runtime accepts.
    """

    name: str
    axis: str
    length: str
    low: int
    high: int
    bound: int
    is_declared: bool


@dataclass(frozen=True)
class Guard:
    """A condition on the symbols, as a Python expression.

    Attributes:
        origin: The file that added it: torch's, for a check inside an op. None in a `.pt2`.
        frame: The model's line, where that is known.
    """

    code: str
    origin: str | None = None
    frame: Frame | None = None

    @functools.cached_property
    def symbols(self) -> set[str]:
        """The names of the symbols in the condition."""
        return set(_SYMBOL.findall(self.code))

    def holds(self, point: Point) -> bool:
        """Whether the condition is true for these values of the symbols."""
        try:
            return bool(evaluated(self.code, point))
        except ArithmeticError:
            return False


def evaluated(code: str, point: Point) -> Any:
    """The value of a size formula, as torch prints it, for these values of the symbols."""
    return _function(code)(point)


@functools.lru_cache(maxsize=4096)
def _function(code: str) -> Callable[[Point], Any]:
    body = _SYMBOL.sub(r"point['\g<0>']", code)
    function: Callable[[Point], Any] = eval(f"lambda point: {body}", {**SYMPY_INTERP, "math": math})
    return function


def _python(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def _formula(size: Any) -> str:
    return str(size) if isinstance(size, int) else _python(size.node.expr)


class DynamicSizes:
    """The dynamic sizes of one method.

    Attributes:
        names: The names of its flat inputs.
        symbols: Its symbols, by name. Empty if every size is fixed.
    """

    def __init__(self, program: ExportedProgram, declared: Declared) -> None:
        self._program, inputs = program, user_inputs(program)
        self.names = [node.name for node in inputs]
        self._values = [node.meta.get("val") for node in inputs]
        self.symbols: dict[str, Symbol] = {}
        # An axis that is a symbol itself names it, before any that is derived from it.
        for place, size in sorted(self._sizes(), key=lambda each: not each[1].node.expr.is_Symbol):
            self._environment, free = size.node.shape_env, size.node.expr.free_symbols
            if len(free) == 1 and (name := str(symbol := next(iter(free)))) not in self.symbols:
                self.symbols[name] = self._described(symbol, place, size, declared.get(place))

    def _sizes(self) -> Iterator[tuple[tuple[int, int | None], Any]]:
        for at, value in enumerate(self._values):
            sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            yield from (
                ((at, axis), size) for axis, size in sizes if isinstance(size, torch.SymInt)
            )

    def _described(
        self, symbol: Any, place: tuple[int, int | None], size: Any, declared: Any
    ) -> Symbol:
        name, length = self.names[place[0]], _formula(size)
        limits = self._program.range_constraints.get(symbol) or self._environment.bound_sympy(
            symbol
        )
        low = max(1, int(limits.lower)) if limits.lower.is_Integer else 1
        # With no maximum, ExecuTorch plans for the size that was exported.
        has_maximum = limits.upper.is_Integer and limits.upper < 2**62
        bound = int(limits.upper) if has_maximum else _solved(length, nodes.example_size(size))
        high, is_declared = bound, bool(declared and size.node.expr.is_Symbol)
        if is_declared:
            low, high = max(1, declared[0] or 1), declared[1] or bound
        axis = name if place[1] is None else f"{name}.shape[{place[1]}]"
        return Symbol(str(symbol), axis, length, low, high, bound, is_declared)

    def point_of(self, values: list[Any]) -> Point | None:
        """The symbols' values in these flat inputs. None if no values give such inputs."""
        lengths = {}
        for (at, axis), size in self._sizes():
            try:
                lengths[_formula(size)] = int(values[at] if axis is None else values[at].size(axis))
            except (IndexError, AttributeError, TypeError):
                return None
        point = {name: _solved(e.length, lengths[e.length]) for name, e in self.symbols.items()}
        known = (item for item in lengths.items() if set(_SYMBOL.findall(item[0])) <= set(point))
        return point if [evaluated(f, point) for f, _ in known] == [*lengths.values()] else None

    def shapes_at(self, point: Point) -> list[tuple[int, ...] | int | None]:
        """Each input's shape at a point, or a dynamic integer's value. Other inputs give None."""

        def at_point(value: Any) -> tuple[int, ...] | int | None:
            if isinstance(value, torch.Tensor):
                return tuple(int(evaluated(_formula(size), point)) for size in value.shape)
            return (
                int(evaluated(_formula(value), point)) if isinstance(value, torch.SymInt) else None
            )

        return list(map(at_point, self._values))

    def in_words(self, code: str) -> str:
        """A formula with axis names, such as `x.shape[0]`, in place of the symbols."""

        def axis(match: re.Match[str]) -> str:
            symbol = self.symbols[match[0]]
            return symbol.axis if symbol.length == symbol.name else symbol.name

        for symbol in self.symbols.values():
            code = (
                code.replace(symbol.length, symbol.axis) if symbol.length != symbol.name else code
            )
        return _SYMBOL.sub(axis, code)

    @functools.cached_property
    def guards(self) -> list[Guard]:
        """The guards on the inputs' sizes, in the order that tracing met them."""
        if not self.symbols:
            return []
        sources = (each for own in self._environment.var_to_sources.values() for each in own)
        was_traced_here = any(each.name.startswith("L[") for each in sources)
        found = self._traced_guards() if was_traced_here else self._saved_guards()
        first = {guard.code: guard for guard in reversed(list(found))}
        return [e for e in reversed(first.values()) if e.symbols and e.symbols <= set(self.symbols)]

    def _traced_guards(self) -> Iterator[Guard]:
        frames = GUARD_FRAMES.get(self._environment, {})
        for guard in self._environment.guards:
            asker, frame = guard.sloc.framework_loc, frames.get(guard.expr)
            origin = getattr(asker, "filename", "")
            if not frame and (place := _DYNAMO_PLACE.search(guard.sloc.maybe_user_loc or "")):
                frame = Frame(place[1], int(place[2]), place[3])
            if not frame and origin:
                frame = Frame(origin, asker.lineno, asker.name)
            yield Guard(_python(guard.expr.xreplace(self._environment.replacements)), origin, frame)

    def _saved_guards(self) -> Iterator[Guard]:
        """The guards of a `.pt2`, which keeps each as text with input paths for symbols."""
        formulas = {place: _formula(size) for place, size in self._sizes()}

        def formula(match: re.Match[str]) -> str:
            name = re.sub(r"\W+", "_", match[1]).strip("_").lower()
            number = name.removeprefix("flat_args_")
            at = int(number) if number.isdigit() else self.names.index(name)
            return f"({formulas[at, None if match[2] is None else int(match[2])]})"

        for code in self._program._guards_code:
            try:
                yield Guard(re.sub(r"\((s\d+)\)", r"\1", _SOURCE.sub(formula, code)))
            except (KeyError, ValueError):
                continue  # It is about a stride, or about a tensor that is no input.

    @functools.cached_property
    def _shapes(self) -> Counter[tuple[str, ...]]:
        """The shapes of all that the graph computes, with the scores inside each attention."""
        shapes: list[Any] = []
        for _, node in nodes.walk(self._program.graph_module):
            if node.op == "call_function":
                shapes += (each.shape for each in nodes.tensors(node.meta.get("val")))
            if "scaled_dot_product" in nodes.op_name(node.target):
                query, key = (node.args[at].meta["val"].shape for at in (0, 1))  # type: ignore[union-attr]
                shapes.append((*query[:-1], key[-2]))
        distinct = Counter(
            tuple(s if isinstance(s, int) else s.node.expr for s in e) for e in shapes
        )
        return Counter({tuple(map(_python, shape)): count for shape, count in distinct.items()})

    def elements_at(self, point: Point) -> tuple[int, int]:
        """How many elements the graph computes in all, and how many its largest tensor has."""

        def length(formula: str) -> int:
            is_known = set(_SYMBOL.findall(formula)) <= set(point)
            return max(1, int(evaluated(formula, point))) if is_known else 1

        counts = [(math.prod(map(length, shape)), count) for shape, count in self._shapes.items()]
        return sum(each * count for each, count in counts) or 1, max(counts, default=(1, 1))[0]


def _solved(formula: str, length: int) -> int:
    """The symbol's value for an axis of this length. A derived axis is linear in it."""
    name = _SYMBOL.findall(formula)[0]
    at_one, at_two = (evaluated(formula, {name: each}) for each in (1, 2))
    return int(1 + (length - at_one) // (at_two - at_one or 1))


def declared_ranges(
    module: torch.nn.Module, example: Any, flat: list[Any], dynamic_shapes: Any
) -> Declared:
    """The ranges of `Dim.AUTO` and `Dim.DYNAMIC` before export narrowed them."""
    from torch.export.dynamic_shapes import _combine_args, _DimHint, _tree_map_with_path

    found: dict[tuple[int, int | None], tuple[int | None, int | None]] = {}

    def note(_: Any, value: Any, given: Any) -> None:
        by_axis = dict(enumerate(given)) if isinstance(given, list | tuple) else given
        for axis, dim in by_axis.items() if isinstance(by_axis, dict) else [(None, given)]:
            places = (at for at, each in enumerate(flat) if each is value)
            if isinstance(dim, _DimHint):
                found.update(dict.fromkeys(((at, axis) for at in places), (dim.min, dim.max)))

    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *example)
    arguments: Any = _combine_args(module, *example)
    if isinstance(dynamic_shapes, list | tuple):
        arguments = type(dynamic_shapes)(arguments.values())
    _tree_map_with_path(note, arguments, dynamic_shapes, tree_name="inputs")
    return found
