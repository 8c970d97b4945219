"""Where a CPU kernel rounds: after every operation, as eager PyTorch does, except inside a polynomial.

IREE lets LLVM contract any product into the sum that it feeds. LLVM then decides use by use, so `x * c` can be
rounded in a row's maximum and exact in `x * c - maximum`, and the softmax of large numbers overflows. Counting a
product's uses would not help, since another kernel may compute it too. So every product is fenced, and we form the
fused multiply-adds ourselves, by a rule that looks only at what a value is made of: each kernel decides alike.

GPUs need none of this. IREE's PTX names a rounding in each instruction, and `gpu.module` sees to SPIR-V.
"""

from ..builder import Register
from ..linalg import Formula

MULTIPLY_ADD = "llvm.intr.fmuladd"
# LLVM turns some divisions into products, and IREE's expansions of the math functions end in one.
_MAY_MULTIPLY = ("arith.mulf", "arith.divf", "math.")


def rounded(op: str, result: Register) -> Register:
    """The result of `op`, in a form that no later sum can be contracted with. It costs no instruction."""
    if result.element.startswith("f") and op.startswith(_MAY_MULTIPLY):
        return result.builder.op("llvm.intr.arithmetic.fence", result)
    return result


def contract_series(formula: Formula) -> Formula:
    """Makes each step of Horner's or Clenshaw's recurrence, from the second on, one multiply-add.

    A step is `before * x + coefficient`, with a coefficient that is compiled in. A program's own numbers never are,
    so no op's result is a product that goes unrounded.
    """
    given = formula.instructions
    instructions, steps = list(given), set()

    def is_coefficient(number: int) -> bool:
        op, _, args, _ = given[number]
        return given[args[0] if op == "arith.subf" else number].op == "constant"

    for number, instruction in enumerate(given):
        if instruction.op != "arith.addf":
            continue
        product, addend = instruction.args
        if given[product].op == "arith.mulf" and is_coefficient(addend):
            steps.add(number)
            if not steps.isdisjoint(given[product].args):
                instructions[number] = instruction._replace(op=MULTIPLY_ADD, args=(*given[product].args, addend))
    return formula._replace(instructions=instructions)
