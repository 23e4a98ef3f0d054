"""Triton's interpreter, with a dot product whose bits are a row's own, and without the work that it repeats."""

from dataclasses import replace

import numpy as np
from triton.language import core
from triton.runtime import interpreter

_patched_modules = set()  # In this launch.


def interpret(launch):
    _patched_modules.clear()
    with np.errstate(all="ignore"):
        return launch.run()


def patch_interpreter():
    interpreter.InterpreterBuilder.create_dot = _dot_in_one_order
    interpreter.InterpretedFunction.__call__ = _call_patching_once
    # It would work out whether each sum of integers overflows, and then ignore the answer.
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    _remember_types()


def _dot_in_one_order(_builder, a, b, sums, *_precision):
    """The interpreter's own dot is BLAS, whose bits depend on a row's place in the tile. A GPU's do not."""
    products = np.einsum("mk,kn->mn", a.data.astype(sums.data.dtype), b.data.astype(sums.data.dtype))
    return interpreter.TensorHandle(products + sums.data, sums.dtype.scalar)


def _call_patching_once(function, *arguments, **keywords):
    """The interpreter patches the whole language again at each call within a kernel, which takes most of its time."""
    if function.fn.__module__ not in _patched_modules:
        _patched_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **keywords)


def _remember_types():
    """Each operation would build and check its types anew. Here Triton's own code does so once for each type."""
    make_type, make_tensor, find_dtype = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    types, tensors, dtypes = {}, {}, {}

    def init_type(self, element_ty, shape):
        if (key := (element_ty.name, *map(core._unwrap_if_constexpr, shape))) not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = init_type, init_tensor, numpy_dtype
