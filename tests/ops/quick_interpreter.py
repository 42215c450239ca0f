"""Lets Triton's interpreter remember the types that it would build anew for every operation.

Each is still built once by Triton's own code, with its checks.
"""

import numpy as np

_blocks, _tensors = {}, {}


def install(monkeypatch):
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    build_block, build_tensor = tl.block_type.__init__, tl.tensor.__init__
    broadcast = TritonSemantic.broadcast_impl_value

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key in _blocks:
            self.__dict__.update(_blocks[key])
        else:
            build_block(self, element_ty, shape)
            _blocks[key] = vars(self).copy()

    def tensor(self, handle, type):
        if type.name in _tensors:
            self.__dict__.update(_tensors[type.name], handle=handle)
        else:
            build_tensor(self, handle, type)
            _tensors[type.name] = vars(self) | {"handle": None}

    def broadcast_unless_alike(self, lhs, rhs):
        return (lhs, rhs) if lhs.shape.values == rhs.shape.values else broadcast(self, lhs, rhs)

    def splat(block, scalar):
        value = np.asarray(scalar.data, interpreter._get_np_dtype(scalar.dtype))
        return interpreter.TensorHandle(np.broadcast_to(value, block.shape), scalar.dtype.scalar)

    monkeypatch.setattr(tl.block_type, "__init__", block)
    monkeypatch.setattr(tl.tensor, "__init__", tensor)
    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", broadcast_unless_alike)
    monkeypatch.setattr(interpreter.interpreter_builder, "create_splat", splat)
