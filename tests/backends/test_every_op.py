"""Each backend has every op, as ops/ declares it, and none that is the reference's."""

import inspect

import pytest

from support.operands import valid_operands
from surefoot.backends.cpu import _native
from surefoot.ops import OP_NAMES, Ops


def public_names(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_the_cpu_has_a_kernel_for_each_op_and_no_other(cpu):
    assert public_names(_native.KernelSet) == {*OP_NAMES, "name", "pack"}
    assert set(vars(cpu.ops)) == set(OP_NAMES)


@pytest.mark.parametrize("op", OP_NAMES)
def test_the_binding_takes_the_declared_operands(cpu, op):
    """test_bad_operands.py then finds each tensor under its name, and so in its place."""
    _, *parameters = inspect.signature(getattr(Ops, op)).parameters.values()
    operands = valid_operands(cpu, op)
    assert list(operands) == [each.name for each in parameters if each.default is each.empty]
    required, optional = list(operands.values()), [each.default for each in parameters[len(operands) :]]
    getattr(cpu.ops, op)(*required, *optional)
    cpu.synchronize()
    for given in (required[:-1], [*required, *optional, None]):
        with pytest.raises(ValueError, match=f"^{op}: "):
            getattr(cpu.ops, op)(*given)


@pytest.mark.triton
def test_triton_has_a_launcher_of_its_own_for_each_op_with_the_declared_signature():
    from surefoot.backends.cuda.ops import TritonOps

    assert public_names(TritonOps) == {*OP_NAMES, "unpack_gathered"}  # A CPU gathers through the host.
    for op in OP_NAMES:
        launcher = getattr(TritonOps, op)
        assert launcher.__module__ == getattr(Ops, op).__module__.replace("surefoot", "surefoot.backends.cuda")
        assert inspect.signature(launcher) == inspect.signature(getattr(Ops, op)), op
