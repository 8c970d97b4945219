"""Traces a module or a function into one functional graph of its inputs and its weights."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ...compat import torch as internals
from ...compat import tracing
from ...dispatch.wrapper import DeviceTensor
from ...errors import CompileError
from ...tensor.enable import suspended
from ...tensor.moves import unwrap
from .decompositions import decompositions
from .imported import ImportedGraph
from .shapes import Sizes

_TORCHSCRIPT = (torch.jit.ScriptModule, torch.jit.ScriptFunction)


class Arguments(NamedTuple):
    """A call's tensors, and the rest of it: the `others` (None in a tensor's place) and their structure."""

    tensors: list[torch.Tensor]
    others: list[Any]
    places: list[int]
    structure: Any

    @classmethod
    def of(cls, value: Any) -> "Arguments":
        leaves, structure = internals.tree_flatten(value)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        others = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return cls([leaves[i] for i in places], others, places, structure)

    def rebuild(self, tensors: Sequence[Any]) -> Any:
        leaves = list(self.others)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        return internals.tree_unflatten(leaves, self.structure)


class Capture(NamedTuple):
    """The graph takes `constants`, the call's tensors, and the weights. It gives new values for the
    `mutated` ones among the last two, and then the leaves of the result, which has `structure`."""

    graph: ImportedGraph
    constants: list[torch.Tensor]
    mutated: list[int]
    structure: Any

    def covers(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether it is right for the call's tensors and the weights, given that only their sizes have changed."""
        return Sizes(self.graph.inputs, [*self.constants, *tensors]).hold()


def label_of(function: Any) -> str:
    names = (getattr(function, attribute, None) for attribute in ("original_name", "__name__", "name"))
    return next((name for name in names if isinstance(name, str)), type(function).__name__)


def weights_of(function: Any) -> dict[str, torch.Tensor]:
    is_module = isinstance(function, torch.nn.Module)
    return dict([*function.named_parameters(), *function.named_buffers()]) if is_module else {}


class _Flat(torch.nn.Module):
    """`torch.export` would take a submodule's weights for its own, so the real one is kept in a closure."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self.function(tensors)


def _from_torchscript(script: Any, args: tuple, kwargs: dict[str, Any]) -> torch.nn.Module:
    schema = getattr(script, "forward", script).schema
    if kwargs or len(args) < len(schema.arguments) - isinstance(script, torch.nn.Module):
        raise ValueError("a TorchScript module must be given all of its arguments, by position")
    return tracing.torchscript_to_fx(script, args)


@contextlib.contextmanager
def _tracing(label: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(), torch.no_grad(), suspended():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        if isinstance(error, CompileError):
            raise
        raise CompileError(f"{label} cannot be traced as one graph: {error}", "tracing") from error


def capture(
    function: Any, arguments: Arguments, hints: Sequence[Sequence[int]] | None = None, legal: Collection[str] = ()
) -> Capture:
    """With `hints`, the call's tensors are traced at those shapes, and each size above 1 is a symbol wherever
    the code leaves it free."""
    label, weights, count = label_of(function), weights_of(function), len(arguments.tensors)
    structures: list[Any] = []

    def call(tensors: list[torch.Tensor]) -> list[Any]:
        args, kwargs = arguments.rebuild(tensors[:count])
        state = {name: tensor for name, tensor in zip(weights, tensors[count:]) if name in used}
        results = torch.func.functional_call(function, state, args, kwargs) if state else function(*args, **kwargs)
        leaves, structure = internals.tree_flatten(results)
        structures.append(structure)
        return leaves

    with _tracing(label):
        # Tracing needs only shapes, and a wrapped tensor would bring its own ops into the graph.
        real = [*arguments.tensors, *weights.values()]
        shapes = [*(hints or ()), *(x.shape for x in real[len(hints or ()) :])]
        tensors = [torch.empty(shape, dtype=x.dtype, device="cpu") for x, shape in zip(real, shapes)]
        if isinstance(function, _TORCHSCRIPT):
            function = _from_torchscript(function, *arguments.rebuild(tensors[:count]))
        used = set(weights_of(function))
        sizes: list[Any] = [[torch.export.Dim.AUTO if size > 1 else None for size in shape] for shape in hints or ()]
        sizes += [None] * (len(tensors) - len(sizes))
        with tracing.sizes_may_be_one(hints is not None):
            program = torch.export.export(_Flat(call), (tensors,), dynamic_shapes=(sizes,), strict=False)
            program = program.run_decompositions(decompositions(legal))
            signature, held = program.graph_signature, program.state_dict | program.constants
            constants = [held[spec.target] for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT]
            mutated = []
            for spec in signature.output_specs:
                if spec.kind == OutputKind.USER_INPUT_MUTATION:
                    mutated.append(list(signature.user_inputs).index(spec.target))
                elif spec.kind != OutputKind.USER_OUTPUT:
                    raise CompileError(f"{label} changes a tensor that is neither its input nor its weight", "tracing")
            constants = [unwrap(x) if isinstance(x, DeviceTensor) else x for x in constants]
            return Capture(ImportedGraph(program.graph_module, label), constants, mutated, structures[-1])


def capture_dynamic(function: Any, arguments: Arguments) -> Capture:
    """The most general graph that covers the call."""
    tensors, reason = [*arguments.tensors, *weights_of(function).values()], "its sizes are fixed"
    shapes = tuple(tuple(x.shape) for x in arguments.tensors)
    # A size of 1 is most often a batch, which should stay free; but it may be there to broadcast.
    widened = tuple(tuple(2 if size == 1 else size for size in shape) for shape in shapes)
    for hints in dict.fromkeys((widened, shapes)):
        try:
            traced = capture(function, arguments, hints)
            if traced.covers(tensors):
                return traced
        except CompileError as error:
            reason = str(error)
    # If the call itself is wrong, this says so with numbers in place of symbols.
    traced = capture(function, arguments)
    warnings.warn(f"{traced.graph.label} takes one compile per shape: {reason}", stacklevel=1)
    return traced
