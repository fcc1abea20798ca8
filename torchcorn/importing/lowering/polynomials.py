"""Arithmetic in one normal form, so that a batch norm is known by what it computes and not by how it was typed."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce

from torchcorn.importing.lowering.flows import Flow, Formula, Value
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.values import Mark, Numbers, tidy
from torchcorn.tf_files.nodes import Wire
from torchcorn.tf_files.tensors import typed

Monomial = frozenset[tuple[Hashable, int]]  # Each factor with its power.
_ONE: Monomial = frozenset()
_MOST_TERMS = 24
_DIGITS = 6  # Constants are float32, so 1/6 and 0.16666667 are one number.


class Opaque(Exception):
    """The arithmetic has no normal form."""


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        sums: dict[Monomial, float] = defaultdict(float)
        sizes: dict[Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            sums[monomial] += coefficient
            sizes[monomial] += abs(coefficient)
        self.terms = {key: value for key, value in sums.items() if abs(value) > 2e-7 * sizes[key]}
        if len(self.terms) > _MOST_TERMS or not all(map(math.isfinite, sums.values())):
            raise Opaque

    @cached_property
    def _key(self) -> frozenset[tuple[Monomial, float]]:
        return frozenset((monomial, tidy(value, _DIGITS)) for monomial, value in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial([*self.terms.items(), *_lifted(other).terms.items()])

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + _lifted(other) * -1

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        pairs = ((ours, theirs) for ours in self.terms.items() for theirs in _lifted(other).terms.items())
        return Polynomial((_times(left, right), a * b) for (left, a), (right, b) in pairs)

    def __truediv__(self, other: "Polynomial | float") -> "Polynomial":
        divisor = _lifted(other)
        if len(divisor.terms) != 1:
            divisor = call("sum", divisor)
        ((monomial, coefficient),) = divisor.terms.items()
        return self * Polynomial([(frozenset((factor, -power) for factor, power in monomial), 1 / coefficient)])

    @property
    def constant(self) -> float:
        return self.terms.get(_ONE, 0.0)

    @property
    def factors(self) -> set[Hashable]:
        return {factor for monomial in self.terms for factor, _ in monomial}

    def coefficient(self, product: "Polynomial") -> float:
        (monomial,) = product.terms
        return self.terms.get(monomial, 0.0)

    def calls(self, name: str) -> list["Applied"]:
        return [factor for factor in self.factors if isinstance(factor, Applied) and factor.name == name]


@dataclass(frozen=True)
class Applied:
    name: str
    argument: Polynomial
    axes: tuple[int, ...] = ()


def symbol(factor: Hashable) -> Polynomial:
    return Polynomial([(frozenset([(factor, 1)]), 1.0)])


def number(value: float) -> Polynomial:
    return Polynomial([(_ONE, value)])


def call(name: str, argument: Polynomial, axes: tuple[int, ...] = ()) -> Polynomial:
    return symbol(Applied(name, argument, axes))


def absolute(value: Polynomial) -> Polynomial:
    """With the scale and sign taken out, so that |-2x| is 2|x|."""
    if not value.factors:
        return number(abs(value.constant))
    leading = value.terms[max(value.terms, key=lambda monomial: (len(monomial) > 0, hash(monomial)))]
    return call("Abs", value / leading) * abs(leading)


def larger(a: Polynomial, b: Polynomial | float) -> Polynomial:
    return (a + b + absolute(a - b)) / 2


def mean(value: Polynomial, axes: tuple[int, ...]) -> Polynomial:
    """The mean is linear, and an earlier mean over the same axes is a constant to it."""
    total = number(0)
    for monomial, coefficient in value.terms.items():
        outside = frozenset(pair for pair in monomial if _is_constant_over(pair[0], axes))
        inside = call("Mean", Polynomial([(monomial - outside, 1.0)]), axes) if monomial - outside else 1.0
        total += Polynomial([(outside, coefficient)]) * inside
    return total


def _is_constant_over(factor: Hashable, axes: tuple[int, ...]) -> bool:
    if isinstance(factor, Numbers):  # Old versions shift by the moving mean. `Region.spans` shows if it is by channel.
        return 0 in axes
    return isinstance(factor, Applied) and factor.name == "Mean" and factor.axes == axes


def _lifted(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else number(value)


def _times(left: Monomial, right: Monomial) -> Monomial:
    powers = dict(left)
    for factor, power in right:
        powers[factor] = powers.get(factor, 0) + power
    return frozenset(pair for pair in powers.items() if pair[1])


def _power(base: Polynomial, exponent: Polynomial) -> Polynomial:
    power = abs(exponent.constant)
    if exponent.factors or power not in (0.5, 1, 2, 3):
        raise Opaque
    result = call("Sqrt", base) if power == 0.5 else reduce(Polynomial.__mul__, [base] * int(power))
    return result if exponent.constant > 0 else number(1) / result


# Where the two sides are equal, > and >= differ; nothing that is matched here can tell.
_FORMS: dict[str, Callable[..., Polynomial]] = {
    "Add": Polynomial.__add__,
    "Sub": Polynomial.__sub__,
    "Mul": Polynomial.__mul__,
    "RealDiv": Polynomial.__truediv__,
    "Neg": lambda a: a * -1,
    "Square": lambda a: a * a,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Reciprocal": lambda a: number(1) / a,
    "Rsqrt": lambda a: number(1) / call("Sqrt", a),
    "Pow": _power,
    "Abs": absolute,
    "Relu": lambda a: larger(a, 0),
    "Maximum": larger,
    "Minimum": lambda a, b: (a + b - absolute(a - b)) / 2,
    "Greater": lambda a, b: call("Step", a - b),
    "GreaterEqual": lambda a, b: call("Step", a - b),
    "Less": lambda a, b: number(1) - call("Step", a - b),
    "LessEqual": lambda a, b: number(1) - call("Step", a - b),
    "Select": lambda test, yes, no: test * yes + (number(1) - test) * no,
    "Identity": lambda a: a,
}
_CALLS = ("Sqrt", "Sigmoid", "Tanh", "Softplus", "Erf", "Erfc", "Exp", "Floor", "Relu6")
_KNOWN_FORMS = ("Add", "Sub", "Mul", "RealDiv", "Neg", "Reciprocal", "Rsqrt", "Sqrt", "Pow")


@dataclass
class Region:
    """The arithmetic between one tensor and a later one. Weights and noise are its other unknowns."""

    start: Flow
    forms: dict[Value, Polynomial] = field(default_factory=dict)
    numbers: list[Numbers] = field(default_factory=list)
    # The axes along which each weight or statistic varies, where it meets the whole tensor.
    spans: set[tuple[int, ...]] = field(default_factory=set)

    @property
    def x(self) -> Polynomial:
        return symbol(self.start)

    @property
    def marks(self) -> set[Mark]:
        return {mark for known in self.numbers for mark in known.marks}

    def wires_of(self, form: Polynomial) -> tuple[Wire, ...]:
        flows = (value for value, found in self.forms.items() if found == form and isinstance(value, Flow))
        return tuple(flow.wire for flow in flows if flow.wire)

    def form(self, value: Value) -> Polynomial:
        if value not in self.forms:
            if value is self.start:
                self.forms[value] = self.x
            elif isinstance(value, Numbers):
                self.forms[value] = self._of_known(value)
            elif isinstance(value, Formula):
                self.forms[value] = self._of_formula(value)
            else:
                raise Opaque
        return self.forms[value]

    def _of_known(self, known: Numbers) -> Polynomial:
        array, op = known.array, operation(known.node)
        is_filled = array.size > 1 and not any(array.strides) and known.marks <= {"batch"}
        if array.ndim == 0 or is_filled or known.node.op == "ZerosLike":
            self.numbers.append(known)
            return number(typed(array.flat[0]))
        if op in ("Reshape", "ExpandDims", "Squeeze", "Cast") and known.operands[0].array.dtype.kind == "f":
            return self.form(known.operands[0]) if _sizes(known) == _sizes(known.operands[0]) else symbol(known)
        if op in _KNOWN_FORMS and all(_sizes(operand) in ((), _sizes(known)) for operand in known.operands):
            return self._apply(op, known.operands)
        return symbol(known)

    def _of_formula(self, formula: Formula) -> Polynomial:
        if formula.op == "RandomUniform":
            return symbol(formula)
        if formula.settled:
            raise Opaque
        if formula.op in ("Mean", "Sum", "Max"):
            return self._of_reduction(formula)
        rank = len(self.start.shape)
        if formula.shape == self.start.shape and not formula.is_pooled:
            for operand in formula.operands:
                if (isinstance(operand, Numbers) or operand.is_pooled) and self.form(operand).factors:
                    shape = (1,) * (rank - len(operand.shape)) + operand.shape
                    self.spans.add(tuple(axis for axis, size in enumerate(shape) if size > 1))
        elif any(_sizes(operand) not in ((), _sizes(formula)) for operand in formula.operands):
            raise Opaque
        return self._apply(formula.op, formula.operands)

    def _of_reduction(self, formula: Formula) -> Polynomial:
        source = formula.operands[0]
        is_leading = formula.axes == tuple(range(len(formula.axes)))
        is_lined_up = formula.is_pooled or is_leading or len(formula.shape) == len(source.shape)
        if source.shape != self.start.shape or isinstance(source, Numbers) or source.is_pooled or not is_lined_up:
            raise Opaque
        if formula.op == "Max":
            return call("Max", self.form(source), formula.axes)
        count = math.prod(self.start.full_shape()[axis] for axis in formula.axes)
        return mean(self.form(source), formula.axes) * (count if formula.op == "Sum" else 1)

    def _apply(self, op: str, operands: tuple[Value, ...]) -> Polynomial:
        if op not in _FORMS and op not in _CALLS:
            raise Opaque
        forms = [self.form(operand) for operand in operands]
        return _FORMS[op](*forms) if op in _FORMS else call(op, forms[0])


def _sizes(value: Value) -> tuple[int, ...]:
    return tuple(size for size in value.shape if size != 1)
