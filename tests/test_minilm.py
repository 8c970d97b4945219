"""Pretrained MiniLM through unmodified transformers, and the main example."""

import copy
import re

import torch
import transformers

import eager_iree
from tests.support import ROOT, run_python

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "the quick brown fox jumps over a lazy dog while seven herons wait by the cold river for their fish".split()


def test_padded_batches_equal_eager_and_a_fourth_shape_compiles_nothing(fuse):
    tokenizer, plain = transformers.AutoTokenizer.from_pretrained(NAME), transformers.AutoModel.from_pretrained(NAME)
    exact = copy.deepcopy(plain).double()
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")
    model, built = eager_iree.wrap(copy.deepcopy(plain), backend), []
    for lengths in [(3, 9), (19, 4, 11), (5, 6, 7, 12), (2, 8, 14, 3, 3, 17, 5), (10, 2)]:
        batch = tokenizer([" ".join(WORDS[:length]) for length in lengths], padding=True, return_tensors="pt")
        eager_iree.reset_stats()
        with torch.no_grad():
            result = eager_iree.unwrap(model(**eager_iree.wrap(batch, backend)))
            for ours, theirs, truth in zip(result.values(), plain(**batch).values(), exact(**batch).values()):
                # Within float32 rounding: about as near to the float64 result as PyTorch's own is.
                assert ours.dtype is theirs.dtype
                assert (ours - truth).norm() < 1.5 * (theirs - truth).norm()
        built.append(eager_iree.stats().compiles + eager_iree.stats().disk_hits)
    assert built[0] > 0
    assert built[3:] == [0, 0]


def test_the_example_runs_and_its_second_process_needs_no_compiler():
    script = f"""
        import runpy, sys
        started = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and started.append(details[1]))
        runpy.run_path({str(ROOT / "examples" / "embed_sentences.py")!r}, run_name="__main__")
        print("imported", [name for name in ("torch_mlir", "iree.compiler") if name in sys.modules])
        print("workers", sum("worker_main" in str(command) for command in started))
    """
    run_python(script)
    output = run_python(script).stdout
    assert float(re.search(r"difference from PyTorch: (\S+)", output).group(1)) < 1e-5
    assert re.search(r"compiles +0\n", output)
    assert re.search(r"fallbacks +0\n", output)
    assert output.endswith("imported []\nworkers 0\n")
