"""The table of element types. It imports no torch, since the compiler's workers read it too."""

from typing import NamedTuple


class Element(NamedTuple):
    """An element type that kernels handle.

    `name` is how a spec and the torch dialect write it, and `code` is its number in PyTorch's `ScalarType`.
    Arithmetic on it runs in the type `wide`: half precision must accumulate in float32, and torch-mlir treats
    uint8 as signed in many ops. A CPU kernel loads it as the MLIR type `on_cpu`, and a GPU kernel as `on_gpu`.
    `word` is the `struct` format of a scalar of this type as one of a launch's 64-bit words.
    """

    name: str
    torch_name: str
    code: int
    size: int
    wide: str
    on_cpu: str
    on_gpu: str
    word: str = "q"


# bfloat16 travels as its bits: few targets load it, and none of ours computes in it. On a GPU, so does float16.
ELEMENTS = {
    element.name: element
    for element in (
        Element("i1", "bool", 11, 1, "si32", "i8", "i8"),
        Element("ui8", "uint8", 0, 1, "si32", "i8", "i8"),
        Element("si8", "int8", 1, 1, "si32", "i8", "i8"),
        Element("si16", "int16", 2, 2, "si32", "i16", "i16"),
        Element("si32", "int32", 3, 4, "si32", "i32", "i32"),
        Element("si64", "int64", 4, 8, "si64", "i64", "i64"),
        Element("f16", "float16", 5, 2, "f32", "f16", "i16"),
        Element("bf16", "bfloat16", 15, 2, "f32", "i16", "i16"),
        Element("f32", "float32", 6, 4, "f32", "f32", "f32", "f4x"),
        Element("f64", "float64", 7, 8, "f64", "f64", "f64", "d"),
    )
}
