"""Times jbs beside its peers. Run `python -m benchmarks --help`."""
