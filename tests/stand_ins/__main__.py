"""Runs a command with a stand-in for a GPU's driver: ``python -m tests.stand_ins cuda python script.py``."""

import argparse
import os

from . import KINDS, environment

parser = argparse.ArgumentParser(prog="python -m tests.stand_ins", description=__doc__)
parser.add_argument("driver", choices=KINDS)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
os.execvpe(options.program, [options.program, *options.arguments], os.environ | environment(options.driver))
