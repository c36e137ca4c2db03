"""Speed measurements. Run each module from the repository root: python -m benchmarks.NAME --help."""
