"""Triton's real JIT and launcher, for CPU tensors, on a CUDA driver that runs nothing."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

# The shared memory that a block can have on an A100, an H100 and a B200.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}

_Watcher = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class LauncherError(BaseException):
    """A launch does not fit its kernel. As no `Exception`, it switches no kernel off."""


def _leaves(types: Any) -> list[str]:
    return [types] if isinstance(types, str) else [x for part in types for x in _leaves(part)]


def _parameter_bytes(kernel: Any) -> list[int]:
    """Return the size of each parameter in a kernel's PTX, if its launcher passes just those."""
    entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    types = [x for x in _leaves(kernel.src.signature.values()) if x != "constexpr"]
    # Two pointers to scratch memory follow.
    passed = [8 if x[0] == "*" else -(-int(re.sub(r"\D", "", x)) // 8) for x in types] + [8, 8]
    if passed != declared:
        raise LauncherError(f"{kernel.name} takes parameters of {declared} bytes, not {passed}.")
    return declared


class NullDriver:
    """It serves Triton for the rest of the process, which must not have set TRITON_INTERPRET."""

    def __init__(self, capability: int) -> None:
        self.folder = tempfile.TemporaryDirectory()
        library, source = Path(self.folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self.folder.name
        self.library = ctypes.CDLL(str(library))
        self.launches = ctypes.c_long.in_dll(self.library, "launches")
        self.become(capability)

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        driver = CudaDriver()
        # Triton keeps its kernels by device, so each capability is a device of its own.
        driver.get_current_device = lambda: self.capability
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: divmod(device, 10)
        triton.runtime.driver.set_active(driver)

    def become(self, capability: int) -> None:
        self.capability = capability
        ctypes.c_int.in_dll(self.library, "shared_bytes").value = SHARED_BYTES[capability]

    @contextmanager
    def checking(self) -> Iterator[list[Any]]:
        """Compare each launch in the block with Triton's own, and list the compiled kernels.

        Triton's own binds every argument afresh. The driver must be given the same function, grid,
        threads, shared memory and bytes of parameters both times.
        """
        from fastrbm._backends.triton.launch import Launch

        kernels: list[Any] = []
        sizes: dict[int, list[int]] = {}
        seen: list[Any] = []
        shortened = Launch.__call__

        def watch(config: Any, function: int, parameters: Any) -> int:
            given = enumerate(sizes.get(function, ()))
            seen.append(
                (function, config[:7], [ctypes.string_at(parameters[i], n) for i, n in given])
            )
            return 0

        def compared(launch: Launch, *leading: int) -> None:
            arguments = *leading, *launch.arguments
            kernel = launch.kernel.warmup(*arguments, grid=launch.grid, **launch.options)
            kernel[launch.grid]  # This loads it.
            if kernel.function not in sizes:
                sizes[kernel.function] = _parameter_bytes(kernel)
                kernels.append(kernel)
            seen.clear()
            launch.kernel[launch.grid](*arguments, **launch.options)
            shortened(launch, *leading)
            if len(seen) != 2 or seen[0] != seen[1]:
                raise LauncherError(f"{kernel.name} was not launched as Triton launches it.")

        watcher = ctypes.c_void_p.in_dll(self.library, "watcher")
        callback = _Watcher(watch)
        watcher.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            with mock.patch.object(Launch, "__call__", compared):
                yield kernels
        finally:
            watcher.value = None
