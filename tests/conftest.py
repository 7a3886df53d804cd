"""How the tests are run. What they share is in common.py.

No conftest.py may import ptq, since common.py has to set up Triton first.
"""

import gc

import pytest
from _pytest import runner

# These start first, so that no worker is left with a long test after the others have finished.
SLOWEST_FILES = ("test_iree.py", "test_real_model.py", "test_large_models.py", "test_compile.py")
SLOWEST_FILES += ("test_second_device.py",)


def with_room_on_the_stack(function):
    """Give a function so large a frame that all the calls below it fit in the same allocation.

    CPython keeps frames in chunks of 16 kB, and maps and unmaps a chunk whenever the depth of calls
    crosses its edge. In torch's deep stacks that takes a twentieth of the time.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**17)
    return function


@with_room_on_the_stack
def pytest_configure(config):
    if config.getoption("numprocesses", None):
        return  # this process only hands out tests, and its workers would wait for its imports
    gc.disable()  # importing torch and transformers makes millions of objects, and no garbage
    config.pluginmanager.import_plugin("tests.common")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.hookimpl(tryfirst=True)
@with_room_on_the_stack
def pytest_runtest_protocol(item, nextitem):
    return runner.pytest_runtest_protocol(item, nextitem)
