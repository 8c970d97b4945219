"""Which instructions of an attention kernel's formula are what, for the schedules that run it."""

from collections.abc import Iterable
from typing import NamedTuple

from ..core.spec import Node, Store
from .frame import Frame
from .linalg import Formula

QUERY, KEY, FEATURE = 3, 4, 5


def under(formula: Formula, roots: Iterable[int], *ops: str) -> list[int]:
    """The instructions that `roots` are made of, or those of them with one of `ops`. It stops at products."""
    found = set(roots)
    for number in reversed(range(len(formula.instructions))):
        found.update(formula.instructions[number].args if number in found else ())
    return [number for number in sorted(found) if not ops or formula.instructions[number].op in ops]


def loads(formula: Formula, root: int) -> list[int]:
    """The instructions under `root` that read memory."""
    return [i for i in under(formula, [root], "parameter") if formula.instructions[i].attr.op == "load"]


def operand(formula: Formula, product: int, side: int) -> Node:
    """The load that is a product's left (0) or right (1) operand, before it is widened."""
    (number,) = loads(formula, formula.instructions[product].attr[side])
    return formula.instructions[number].attr


class Forward(NamedTuple):
    """`product` is of a query and a key, and gives a `score` if the key is `visible`. A score and the `peak` of the
    scores give a `weight`. The weights add up to `total`, and their product with the values is `mix`."""

    product: int
    masks: list[int]
    visible: int
    score: int
    peak: int
    weight: int
    total: int
    mix: int

    @classmethod
    def of(cls, frame: Frame) -> "Forward":
        formula, instructions = frame.formula, frame.formula.instructions
        reductions = {found.attr[0]: i for i, found in enumerate(instructions) if found.op == "reduce"}
        peak, total = reductions["arith.maximumf"], reductions["arith.addf"]
        score, weight = (instructions[number].args[0] for number in (peak, total))
        (product,), (visible,) = (under(formula, [score], op) for op in ("matmul", "arith.cmpi"))
        (mix,) = set(under(formula, formula.results.values(), "matmul")) - {product}
        return cls(product, loads(formula, score), visible, score, peak, weight, total, mix)


class Backward(NamedTuple):
    """`product`, `masks` and `visible` are as in `Forward`, and with the load `log_total` they give a `raw` weight.

    A query has two sums: its `mass`, of the raw weights, which counts only if it is `coarse`; and its `centre`, over
    the features. `weight_grad` is the product of the result's gradient and a value. All these give a `weight` and a
    `score_grad`, the left operands of three more products, which are stored as they are.
    """

    product: int
    masks: list[int]
    visible: int
    log_total: int
    raw: int
    coarse: int
    mass: int
    centre: int
    weight_grad: int
    weight: int
    score_grad: int
    query_grad: Store
    key_grad: Store
    value_grad: Store

    @classmethod
    def of(cls, frame: Frame) -> "Backward":
        formula, instructions, spec = frame.formula, frame.formula.instructions, frame.spec

        def left(store: Store) -> int:
            return instructions[formula.results[store.value]].attr[0]

        (query_grad,) = (store for store in spec.stores if spec.nodes[store.value].attr == (KEY,))
        score_grad, others = left(query_grad), [store for store in spec.stores if store != query_grad]
        value_grad, key_grad = sorted(others, key=lambda store: left(store) == score_grad)
        weight = left(value_grad)
        (mass,) = under(formula, [weight], "reduce")
        (centre,) = set(under(formula, [score_grad], "reduce")) - {mass}
        raw = instructions[mass].args[0]
        (product,), (visible,) = (under(formula, [raw], op) for op in ("matmul", "arith.cmpi"))
        # The two are one if their operands are the same tensors.
        weight_grad = next((i for i in under(formula, [score_grad], "matmul") if i != product), product)
        (coarse,) = (found.args[0] for found in instructions if found.op == "arith.select" and mass in found.args)
        (log_total,) = loads(formula, coarse)
        masks = [number for number in loads(formula, raw) if number != log_total]
        parts = product, masks, visible, log_total, raw, coarse, mass, centre, weight_grad, weight, score_grad
        return cls(*parts, query_grad, key_grad, value_grad)
