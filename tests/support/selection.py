"""`pytest --quick`, which picks the cases that `make test` runs.

The markers `quick` and `interpret` name cases by their parameters, as in `@pytest.mark.quick(block=16, dynamic=True)`.
A marker names every case that has all of those values, and a test may have several markers.
"""

import os

import pytest


def matches(marker, item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return all(name in parameters and parameters[name] == value for name, value in marker.kwargs.items())


def is_named(item, by):
    return any(matches(marker, item) for marker in item.iter_markers(by))


def is_quick(item, backend, is_thorough):
    if backend != "xla" and is_named(item, "interpret"):  # These cases reach every branch of the portable kernels.
        return True
    if backend == "interpret" or item.get_closest_marker("slow"):
        return False
    if item.get_closest_marker("thorough") and not is_thorough:
        return False
    return is_named(item, "quick") or not item.get_closest_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Refuses a marker that names no case, so that a change of parameters cannot drop a test from `make test`."""
    cases = yield
    if isinstance(cases, list) and cases:
        for marker in (*cases[0].iter_markers("quick"), *cases[0].iter_markers("interpret")):
            if marker.args or not any(matches(marker, case) for case in cases):
                pytest.fail(f"a marker `{marker.name}` of {cases[0].originalname} names no case: {marker}", False)
    return cases


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        run = os.environ.get("JBS_BACKEND", "xla"), config.getoption("thorough")
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item, *run)])
        items[:] = [item for item in items if is_quick(item, *run)]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the cases that `make test` runs")
    parser.addoption("--thorough", action="store_true", help="with --quick, add the cases that only CI runs")
