"""Writes a spec as a function in torch-mlir's torch dialect.

The function takes the kernel's operands already viewed as (outer, row) matrices, and returns what its
stores write. Strides are left to the backend, since torch-mlir cannot lower `as_strided`.
"""

import struct

from ..core.elements import ELEMENTS
from ..core.spec import REDUCTIONS, SCANS, Node, Spec

_CONSTANTS = {
    "%one": ("torch.constant.int 1", "!torch.int"),
    "%two": ("torch.constant.int 2", "!torch.int"),
    "%true": ("torch.constant.bool true", "!torch.bool"),
    "%false": ("torch.constant.bool false", "!torch.bool"),
    "%none": ("torch.constant.none", "!torch.none"),
    "%trunc": ('torch.constant.str "trunc"', "!torch.str"),
    "%row": ("torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>", "!torch.list<int>"),
}
# A product's operands have a batch dimension before the rows.
_BATCHED_CONSTANTS = {"%row": (_CONSTANTS["%row"][0].replace("%one", "%two"), _CONSTANTS["%row"][1])}

# A node's ATen op, and the constants that follow its operands. Other nodes have their op's name.
_OPS = {
    "add": "add.Tensor %one",
    "sub": "sub.Tensor %one",
    "mul": "mul.Tensor",
    "div": "div.Tensor",
    "quotient": "div.Tensor_mode %trunc",
    "remainder": "remainder.Tensor",
    "pow": "pow.Tensor_Tensor",
    "and": "bitwise_and.Tensor",
    "or": "bitwise_or.Tensor",
    "xor": "bitwise_xor.Tensor",
    "shl": "bitwise_left_shift.Tensor",
    "shr": "bitwise_right_shift.Tensor",
    "lt": "lt.Tensor",
    "le": "le.Tensor",
    "eq": "eq.Tensor",
    "ne": "ne.Tensor",
    "where": "where.self",
    "sum": "sum.dim_IntList %row %true %none",
    "prod": "prod.dim_int %one %true %none",
    "max": "amax %row %true",
    "min": "amin %row %true",
    "cumsum": "cumsum %one %none",
    "cumprod": "cumprod %one %none",
    "matmul": "bmm",
}

# The operand that an attention's product takes transposed, if it sums over the queries or over the features.
_TRANSPOSED: dict[tuple, int] = {(3,): 0, (5,): 1}

SCALAR, PER_ROW, FULL = range(3)


def levels(spec: Spec) -> list[int]:
    """For each node: whether it has one value in all, one per row, or one per element."""
    found: list[int] = []
    for node in spec.nodes:
        if node.op in ("load", "position"):
            found.append(PER_ROW if spec.accesses[node.attr[-1]].per_row else FULL)
        elif node.op in REDUCTIONS:
            found.append(PER_ROW)
        else:
            found.append(FULL if node.op in SCANS else max((found[arg] for arg in node.args), default=SCALAR))
    return found


def _literal(node: Node) -> str:
    text = node.attr[0]
    if node.dtype == "i1":
        return text.lower()
    if node.dtype in ("f32", "f64"):
        return "0x" + struct.pack(">f" if node.dtype == "f32" else ">d", float(text)).hex().upper()
    return text


def to_torch_dialect(spec: Spec, label: str = "") -> str:
    """A module with one function, `@kernel`. `label` names the op that it was made for."""
    if spec.kind == "routine":  # It has no formula: its schedule writes all of it.
        lines = "".join(f"  // {line}\n" for line in str(spec).splitlines())
        return f'module attributes {{torch.debug_module_name = "{label}"}} {{\n{lines}}}\n'
    full = ",".join("?" * spec.operand_rank)
    shapes = {SCALAR: "", PER_ROW: full[:-1] + "1", FULL: full}
    known = _CONSTANTS | (_BATCHED_CONSTANTS if spec.operand_rank == 3 else {})
    types = {name: type_ for name, (_, type_) in known.items()}
    for i, (node, level) in enumerate(zip(spec.nodes, levels(spec))):
        types[f"%{i}"] = f"!torch.vtensor<[{shapes[level]}],{node.dtype}>"
    parameters, body, used = [], [], {"%one"}
    for i, node in enumerate(spec.nodes):
        name, operands = f"%{i}", [f"%{arg}" for arg in node.args]
        if node.op in ("load", "position", "scalar"):
            parameters.append(name)
            continue
        if node.op == "const":
            literal = f"dense<{_literal(node)}> : tensor<{node.dtype}>"
            body.append(f"{name} = torch.vtensor.literal({literal}) : {types[name]}")
            continue
        if node.op == "take":
            parameters.append(f"%storage{i}")
            types[f"%storage{i}"] = f"!torch.vtensor<[?],{node.dtype}>"
            types[f"%index{i}"] = "!torch.list<vtensor>"
            index = f"{operands[0]} : ({types[operands[0]]}) -> !torch.list<vtensor>"
            body.append(f"%index{i} = torch.prim.ListConstruct {index}")
            op, operands = "index.Tensor_hacked_twin", [f"%storage{i}", f"%index{i}"]
        elif node.op == "cast":
            types[f"%dtype{i}"] = "!torch.int"
            body.append(f"%dtype{i} = torch.constant.int {ELEMENTS[node.dtype].code}")
            op, operands = "to.dtype", [*operands, f"%dtype{i}", "%false", "%false", "%none"]
        elif node.op == "matmul" and node.attr in _TRANSPOSED:
            side, turned = _TRANSPOSED[node.attr], f"%turned{i}"
            types[turned] = types[operands[side]]
            signature = f"{types[turned]}, !torch.int, !torch.int -> {types[turned]}"
            body.append(f"{turned} = torch.aten.transpose.int {operands[side]}, %one, %two : {signature}")
            op, operands[side] = "bmm", turned
            used.add("%two")
        else:
            op, *constants = _OPS.get(node.op, node.op).split()
            operands += constants
        used.update(operands)
        signature = ", ".join(types[operand] for operand in operands)
        body.append(f"{name} = torch.aten.{op} {', '.join(operands)} : {signature} -> {types[name]}")
    body[:0] = [f"{name} = {text}" for name, (text, _) in known.items() if name in used]
    results = [f"%{node}" for node in spec.results]
    result_types = ", ".join(types[result] for result in results)
    body.append(f"return {', '.join(results)} : {result_types}")
    header = ", ".join(f"{name}: {types[name]}" for name in parameters)
    return "\n".join(
        [
            f'module attributes {{torch.assume_strict_symbolic_shapes, torch.debug_module_name = "{label}"}} {{',
            f"  func.func @kernel({header}) -> ({result_types}) {{",
            *(f"    {line}" for line in body),
            "  }",
            "}",
            "",
        ]
    )
