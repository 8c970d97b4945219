"""Runs OpInfo's calls again and again: what the native core repeats must be what Python did first, to the bit.

python -m tests.native.repeat [--columns float32,gradients] [--match REGEX] [--fuse]
"""

import argparse
import re
import sys
import warnings

import torch

import eager_iree
from eager_iree.dispatch.teaching import forget_plans
from tests.conformance.cases import ENTRIES, applies, cases_of, copied, tensors_in
from tests.conformance.compare import UNINITIALISED, snapshot


def _run(case):
    arguments = copied(case.arguments, eager_iree.wrap)
    torch.default_generator.manual_seed(0)
    try:
        return case.call(eager_iree.wrap, *arguments), tensors_in(arguments)
    except Exception as error:  # It must be the same each time.
        return repr(error).splitlines()[0]


def _same(first, second, with_values):
    if not (isinstance(first, tuple) and isinstance(second, tuple)):
        return repr(first) == repr(second)
    (a, a_strides), (b, b_strides) = first, second
    if (a.shape, a.dtype, a_strides) != (b.shape, b.dtype, b_strides):
        return False
    return not with_values or a.is_meta or bool(((a == b) | ((a != a) & (b != b))).all())


def differences(names, column):
    """The cases whose later outcomes differ from their first."""
    forms = ("strided", "inplace", "out", "errors")
    with warnings.catch_warnings(), eager_iree.options(strict=False):
        warnings.simplefilter("ignore")
        cases = [(name, case) for name in names for case in cases_of(ENTRIES[name], column, 4, forms)]
        for _, case in cases:
            _run(case)
        eager_iree.synchronize()
        found = []
        for name, case in cases:
            forget_plans()
            first, *later = (snapshot(_run(case)) for _ in range(4))
            values = ENTRIES[name].name not in UNINITIALISED
            if any(len(x) != len(first) or not all(_same(*pair, values) for pair in zip(first, x)) for x in later):
                found.append(f"{name} [{column}]: {case.label}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--columns", default="float32")
    parser.add_argument("--match", default="")
    parser.add_argument("--fuse", action="store_true")
    options, count, failed = parser.parse_args(), 0, 0
    for column in options.columns.split(","):
        names = [name for name, entry in ENTRIES.items() if applies(entry, column) and re.search(options.match, name)]
        for start in range(0, len(names), 16):
            with eager_iree.options(fuse=options.fuse):
                for line in differences(names[start : start + 16], column):
                    failed += 1
                    print(line, flush=True)
        count += len(names)
    print(f"{count} entries: {failed} cases differ")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
