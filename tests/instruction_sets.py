"""The builds of the CPU kernels that this processor can run."""

import pytest

from fastrbm._backends.cpu import INSTRUCTION_SETS

RUNNABLE = [name for name, runs in INSTRUCTION_SETS.items() if runs]
each_set = pytest.mark.parametrize("instruction_set", RUNNABLE)
