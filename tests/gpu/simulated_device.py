"""A GPU for any build of torch: real values, CUDA's rules, and a log of what the host asks of it.

A tensor on it wraps one on the host. Python sees ``cuda:0``, and torch's C++ the meta device, which
needs no driver. The CPU's kernels stand in for the GPU's, or else the reference runs op by op.
"""

import contextlib
import traceback
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import recording
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch as modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fastrbm._backends import choice, dispatch, faults, subjects, verification

CUDA, _META, _CPU = torch.device("cuda:0"), torch.device("meta:0"), torch.device("cpu")
_HostGenerator, _COMPOSITE = torch.Generator, torch._C.DispatchKey.CompositeImplicitAutograd

# The result's shape or value is needed on the host.
_READING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "bincount", "repeat_interleave", "_linalg_check_errors"),
    *("_linalg_eigh", "_linalg_svd"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKING_HOST_SCALARS = {
    "where",
    "fill_",
    "masked_fill",
    "masked_fill_",
    "_foreach_mul_",
    *_INDEXING,
}


class Event(NamedTuple):
    kind: str  # "launch", "kernel" of fastrbm's, "graph", "copy" that does not block, or "wait"
    what: str
    where: str = ""


class OnDevice(torch.Tensor):
    device, is_cuda, is_meta = CUDA, True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=_META, **layout)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} met a tensor of the simulated device after its block.")

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __format__(self, spec):
        return format(self.item(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return (
            torch.nn.Parameter(copy, self.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy
        )

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def record_stream(self, stream):
        stream.orders.append(f"kept for {stream.name}")


class DeviceGenerator(_HostGenerator):
    device = CUDA

    def clone_state(self):
        return self.get_state()

    def graphsafe_set_state(self, state):
        self.set_state(state)


def _on_host(tree):
    return tree_map_only(OnDevice, lambda x: x.host, tree)


def _is_cuda(x):
    return isinstance(x, str | torch.device) and str(x).startswith("cuda")


class _Naming(TorchFunctionMode):
    """Tells C++ "meta" wherever Python says "cuda"."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "pin_memory":
            self.device.pinned.append(pinned := args[0].clone())
            return pinned
        if name == "new_tensor":
            like, *args = args
            func, name, kwargs = (
                torch.tensor,
                "tensor",
                {"dtype": like.dtype, "device": like.device} | kwargs,
            )
        if name in ("tensor", "as_tensor") and _is_cuda(kwargs.get("device")):
            return func(*args, **{**kwargs, "device": None}).to(_META)
        if name == "__setitem__" and isinstance(args[0], OnDevice) and not torch.is_tensor(args[2]):
            args = *args[:2], torch.tensor(args[2], dtype=args[0].dtype)
        if name in ("to", "_parse_to"):
            args = [_META if _is_cuda(x) else x for x in args]
        if _is_cuda(kwargs.get("device")) and func is not torch.device:
            kwargs["device"] = _META
        return func(*args, **kwargs)


class _Running(modes.TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "fastrbm":
            with self, _Naming(self.device), torch._C._EnableTorchFunction():
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return torch.library.get_kernel(func, "CPU").call_boxed(keys, *args, **kwargs)
        if _is_cuda(kwargs.get("device")):  # Torch's own Python has gone around `_Naming`.
            kwargs["device"] = _META
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # Autograd would have split it into ops, but does not run within an op.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return self.device.run(func, args, kwargs)


class Device:
    """``events`` is the log. ``lag`` counts the host's marks that the device has yet to reach."""

    def __init__(self, free_bytes):
        self.events, self.orders, self.pinned, self.generators = [], [], [], {}
        self.free_bytes, self.lag, self.marks, self.recording = free_bytes, 0, 0, None
        self.default_generator = self.generator("cuda")
        self.default_generator.manual_seed(0)

    def generator(self, device="cpu"):
        if not _is_cuda(device):
            return _HostGenerator()
        generator = DeviceGenerator()
        # An op is handed another Python object for the same generator.
        return self.generators.setdefault(generator._cdata, generator)

    def note(self, kind, what):
        where = ""
        if kind == "wait":
            frames = [x for x in traceback.extract_stack() if "/fastrbm/" in x.filename]
            where = " < ".join(f"{x.name}:{x.lineno}" for x in frames[:-4:-1])
            if self.recording:
                raise RuntimeError(f"{what} waits for the device during a capture, in {where}")
        if not self.recording:
            self.events.append(Event(kind, str(what), where))

    def count(self, *kinds):
        return sum(event.kind in kinds for event in self.events)

    def waits(self):
        return [event for event in self.events if event.kind == "wait"]

    def launch(self, function, written=(), generator=None):
        """Do work on the device, or during a capture keep it for later."""
        return self.recording.add(function, written, generator) if self.recording else function()

    def run(self, func, args, kwargs):
        leaves, target = tree_leaves((args, kwargs)), kwargs.get("device")
        there = [x for x in leaves if isinstance(x, OnDevice)]
        ends_there = bool(there) if target is None else target == _META
        generator = next((x for x in leaves if isinstance(x, _HostGenerator)), None)
        if generator is not None and (generator._cdata in self.generators) != ends_there:
            raise RuntimeError(f"{func} has a generator of another device than its tensors.")
        if not there and not ends_there:
            return func(*args, **kwargs)
        here = [x for x in leaves if torch.is_tensor(x) and not isinstance(x, OnDevice)]
        self._judge(func, args, kwargs, here, ends_there)

        arguments, options = _on_host(
            (args, kwargs if target is None else {**kwargs, "device": _CPU})
        )
        if func.is_view or torch.Tag.inplace_view in func.tags:
            result = func(*arguments, **options)
        else:
            if self.recording:  # A graph holds each shape as it is now, and a host's number too.
                numbers = {id(x): x.clone() for x in here if x.ndim == 0}
                arguments = tree_map_only(
                    torch.Tensor, lambda x: numbers.get(id(x), x.detach()), arguments
                )
            given = dict(zip((x.name for x in func._schema.arguments), arguments, strict=False))
            names = [
                x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write
            ]
            written = tree_leaves([(given | options).get(name, ()) for name in names])
            if torch.Tag.nondeterministic_seeded in func.tags:
                generator = (
                    self.generators[generator._cdata] if generator else self.default_generator
                )
            uses_default = generator is self.default_generator and not options.get("generator")

            def work():
                with self._default_stream() if uses_default else contextlib.nullcontext():
                    return func(*arguments, **options)

            result = self.launch(work, written, generator)
        if (
            func._schema.is_mutable
            and not isinstance(tree_leaves(args)[0], OnDevice)
            and args
            and "out" not in kwargs
        ):
            return args[0]
        if not ends_there:
            return result
        result = tree_map_only(torch.Tensor, OnDevice, result)
        if func._schema.returns and (func.is_view or func._schema.is_mutable):
            return modes.return_and_correct_aliasing(func, args, kwargs, result)
        return result

    @contextlib.contextmanager
    def _default_stream(self):
        """An op that names no generator draws from the device's, and not from the host's."""
        host = torch.get_rng_state()
        torch.set_rng_state(self.default_generator.get_state())
        yield
        self.default_generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)

    def _judge(self, func, args, kwargs, here, ends_there):
        """Log an op, or raise as CUDA would."""
        name = func.overloadpacket.__name__
        here = [] if name.startswith("new_") or name.endswith("_like") else here
        if name in ("copy_", "_to_copy") and (here or not ends_there):
            asked = kwargs.get("non_blocking") or args[2:] == (True,)
            pinned = {x.untyped_storage().data_ptr() for x in self.pinned}
            free = asked and here and here[0].untyped_storage().data_ptr() in pinned
            return self.note("copy" if free else "wait", func)
        if name in _INDEXING and isinstance(args[0], OnDevice):
            indices = [x for x in args[1] if x is not None]
            if any(x.dtype == torch.bool or not isinstance(x, OnDevice) for x in indices):
                return self.note("wait", func)
        lenient = torch.Tag.pointwise in func.tags or name in _TAKING_HOST_SCALARS
        if any(x.ndim or not lenient or (func._schema.is_mutable and x is args[0]) for x in here):
            raise RuntimeError(f"{func} has tensors on both cuda:0 and the CPU.")
        if name in ("_fused_adam_", "_fused_sgd_") and kwargs["lr"].dtype != torch.float32:
            raise RuntimeError(f"{func} takes its rate as float32.")
        if name in _READING:
            self.note("wait", func)
        elif not (
            func.is_view
            or torch.Tag.inplace_view in func.tags
            or "empty" in name
            or name == "_unsafe_view"
        ):
            self.note("launch", func)

    def run_kernel(self, op, problem, steps, *arguments):
        def host(x):
            if not isinstance(x, OnDevice):
                raise RuntimeError(f"The {op} kernel was given a tensor on the CPU.")
            return x.host

        self.note("kernel", op)
        call = verification.map_call(host, problem, *arguments)
        with self.bypassed():
            is_wide = subjects.outline(call[0]).dtype == torch.float64
            kernel = getattr(choice._BACKENDS["reference" if is_wide else "cpu"], op)
            return tree_map_only(torch.Tensor, OnDevice, self.launch(lambda: kernel(*call)))

    @contextlib.contextmanager
    def bypassed(self):
        with modes._disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def _mark(self):
        self.marks = own = self.marks + 1
        return SimpleNamespace(
            query=lambda: own <= self.marks - self.lag,
            synchronize=lambda: self.note("wait", "an event"),
        )

    def cuda(self):
        """Return what takes the place of torch.cuda's functions."""

        def stream(name):
            def wait_stream(other):
                self.orders.append(f"{name} awaits {other.name}")

            own = {"name": name, "wait_stream": wait_stream, "record_event": self._mark}
            return SimpleNamespace(cuda_stream=0, orders=self.orders, **own)

        properties = SimpleNamespace(total_memory=2**36, major=9, minor=0, name="simulated")
        constants = {
            "Stream": stream("side"),
            "current_stream": stream("caller"),
            **dict.fromkeys(["device", "stream"], contextlib.nullcontext()),
            **dict.fromkeys(["set_device", "set_sync_debug_mode", "_lazy_init"], None),
            **dict.fromkeys(["current_device", "get_sync_debug_mode"], 0),
            "get_device_properties": properties,
        }
        return {
            **{name: lambda *_, value=value: value for name, value in constants.items()},
            "default_generators": (self.default_generator,),
            "manual_seed_all": self.default_generator.manual_seed,
            "get_rng_state": lambda *_: self.default_generator.get_state(),
            "set_rng_state": lambda state, *_: self.default_generator.set_state(state),
            "mem_get_info": lambda *_: (self.free_bytes, properties.total_memory),
            "synchronize": lambda *_: self.note("wait", "synchronize"),
            "is_current_stream_capturing": lambda: self.recording is not None,
            "CUDAGraph": lambda: recording.Recording(self),
            "graph": lambda graph, *_: graph.capturing(),
        }


@contextlib.contextmanager
def simulated(*, kernels=True, free_bytes=2**35):
    """Make ``cuda:0`` exist within the block, and give its `Device`."""
    device, engine = Device(free_bytes), torch.autograd._engine_run_backward

    class Generators(type):
        __call__ = staticmethod(device.generator)
        __instancecheck__ = staticmethod(lambda x: isinstance(x, _HostGenerator))

    def backward(*arguments, **options):
        with _Naming(device):
            return engine(*arguments, **options)

    def reference(op, problem, steps, *arguments):
        return getattr(choice._BACKENDS["reference"], op)(problem, *arguments)

    patches = [
        mock.patch.multiple(torch.cuda, **device.cuda()),
        mock.patch.object(torch, "Generator", Generators("Generator", (), {})),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters", lambda _: None),
        mock.patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True),
        mock.patch.object(
            dispatch.Dispatcher, "_run", staticmethod(device.run_kernel if kernels else reference)
        ),
        mock.patch.dict(faults._records),
    ]
    with contextlib.ExitStack() as stack:
        for block in (*patches, _Running(device), _Naming(device)):
            stack.enter_context(block)
        yield device
