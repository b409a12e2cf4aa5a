"""Random workloads for every public name. `python -m benchmarks.sweep` runs them."""
