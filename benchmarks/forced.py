"""`paceline` with one variant of the CPU kernels: python benchmarks/forced.py VARIANT ARGUMENTS."""

import runpy
import sys

from paceline_engine.kernels import native

if __name__ == "__main__":
    variant = sys.argv.pop(1)
    native.use_variant(variant)
    native.variants = lambda: [variant]  # the first is the one that a service logs
    runpy.run_module("paceline_cli.child", run_name="__main__")
