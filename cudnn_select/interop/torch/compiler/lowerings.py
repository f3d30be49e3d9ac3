"""The operators that we put into a graph, and what Inductor makes of them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ....fusion import Bias, OutputPitch, Pitch, Statistics
from ....problem import dense_strides
from ..runner import operator_of
from ..task import Task, Tensor
from . import launches

_EMPTY = torch.ops.aten.empty_strided.default
_KERNEL_NAME = "extern_kernels.cudnn_select"

#: The buffer that each lowered site writes its statistics into, by its node.
_statistics: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def _in_order(like: Tensor, shape: Any, last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(tuple(shape), last))


def _fake_result(
    inputs: list[Tensor], text: str, _: bool, like: Tensor | None, says_last: bool
) -> Tensor:
    """It says that it has the order of the node that it replaces, as Inductor's convolutions do."""
    if like is None:
        like = operator_of("forward", Task.parse(text).spec, inputs[0], inputs[1], None, None)()
    return _in_order(inputs[0], like.shape, says_last)


def _fake_ordered(tensor: Tensor, last: bool) -> Tensor:
    return _in_order(tensor, tensor.shape, last)


def _copy_in_order(tensor: Tensor, last: bool) -> Tensor:
    return _fake_ordered(tensor, last).copy_(tensor)


def _as_traced(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _fake_appended(earlier: Tensor | None, part: Tensor, axis: int, extent: int) -> Tensor:
    shape, whole = list(part.shape), list(part.shape)
    shape[axis] += 0 if earlier is None else earlier.shape[axis]
    whole[axis] = extent
    return part.new_empty_strided(shape, dense_strides(tuple(whole), True))


def _fake_statistics(result: Tensor, pooled: bool) -> Tensor:
    samples = Statistics(pooled).samples(result.shape[0])
    return result.new_empty((2, samples, result.shape[1]), dtype=torch.float32)


class Operators(NamedTuple):
    """They exist only to be lowered."""

    site: Any  # a pass
    ordered: Any  # a tensor in a memory order
    lent: Any  # a subgraph's input
    appended: Any  # a concatenation so far
    statistics: Any  # that a pass has written beside its result
    library: object


@functools.cache
def operators() -> Operators:
    from torch._inductor import lowering, select_algorithm

    library: Any = torch.library.Library("cudnn_select", "FRAGMENT")  # type: ignore[no-untyped-call]

    def defined(schema: str, fake: Callable[..., Tensor], lower: Callable[..., Any]) -> Any:
        library.define(f"{schema} -> Tensor")
        operator = getattr(torch.ops.cudnn_select, schema.partition("(")[0]).default
        torch.library.register_fake(operator, fake, lib=library)
        lowering.register_lowering(operator, type_promotion_kind=None)(lower)
        return operator

    site = "site(Tensor[] inputs, str task, bool last, Tensor? like, bool says_last)"
    appended = "appended(Tensor? earlier, Tensor part, int axis, int extent)"
    found = Operators(
        defined(site, _fake_result, _lower_site),
        defined("ordered(Tensor tensor, bool last)", _fake_ordered, _lower_ordered),
        defined("lent(Tensor tensor)", _as_traced, _lower_lent),
        defined(appended, _fake_appended, _lower_appended),
        defined("statistics(Tensor result, bool pooled)", _fake_statistics, _lower_statistics),
        library,
    )
    # A rule puts this one into Dynamo's graph, which may be run as it is.
    library.impl("ordered", _copy_in_order, "CompositeExplicitAutograd")
    vars(select_algorithm.extern_kernels)["cudnn_select"] = launches.run
    return found


def _dense(tensor: Any, last: bool) -> Any:
    from torch._inductor import ir

    strides = dense_strides(tuple(tensor.get_size()), last and len(tensor.get_size()) > 2)
    tensor = ir.ExternKernel.realize_input(tensor)
    return ir.ExternKernel.require_exact_strides(tensor, strides)


def _lower_ordered(tensor: Any, last: bool) -> Any:
    """It is written in that order in the first place."""
    from torch._inductor import ir

    dense = _dense(tensor, last)
    return dense if isinstance(dense, ir.TensorBox) else ir.TensorBox(dense)


def _lower_lent(tensor: Any) -> Any:
    """It lies as it was traced, in memory that is not reused."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    constrain: Any = lowering.constrain_to_fake_tensor
    tensor = ir.ExternKernel.realize_input(constrain(tensor, V.graph.current_node.meta["val"]))
    V.graph.never_reuse_buffers.add(tensor.get_name())
    return tensor if isinstance(tensor, ir.TensorBox) else ir.TensorBox(tensor)


def _moved_into(part: Any, place: Any) -> Any:
    """Has a pass of ours whose result has the strides of `place` write it there. Else None."""
    from torch._inductor import ir

    kernel: Any = part.data.data if isinstance(part.data, ir.StorageBox) else None
    if getattr(kernel, "python_kernel_name", None) != _KERNEL_NAME:
        return None
    storage, layout = ir.as_storage_and_layout(place)
    if type(kernel.layout) is not ir.FixedLayout or kernel.layout.stride != layout.stride:
        return None
    kernel.layout = ir.NonOwningLayout(ir.ReinterpretView(data=storage, layout=layout))
    return kernel


def _lower_appended(earlier: Any, part: Any, axis: int, extent: int) -> Any:
    """Writes `part` behind `earlier`, in one buffer with channels last that is `extent` long.

    As in Inductor's own concatenation, a kernel without code stands for the parts so far. The last
    of those owns the memory.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def nop(layout: Any) -> Any:
        kernel = ir.ConcatKernel(name=None, layout=layout, inputs=[])
        kernel.name = V.graph.register_buffer(kernel)
        return ir.StorageBox(kernel)

    size = list(part.get_size())
    start = 0 if earlier is None else earlier.get_size()[axis]
    end, size[axis] = start + size[axis], extent
    if earlier is None:
        strides = dense_strides(tuple(size), True)
        whole = nop(ir.FixedLayout(part.get_device(), part.get_dtype(), size, strides))
    else:
        whole = earlier.get_layout().view.data
    sliced: Any = ir.SliceView.create
    place, so_far = (sliced(whole, axis, each, end, clamp=False) for each in (start, 0))
    clone: Any = lowering.clone
    written = _moved_into(part, place) or ir.ConcatKernel.realize_into(clone(part), place)
    result = whole if end == extent else nop(ir.NonOwningLayout(so_far))
    result.data.inputs = [written] if earlier is None else [earlier.data.data, written]
    V.graph.register_operation(result.data)
    return ir.TensorBox(result)


def _lower_site(inputs: list[Any], text: str, last: bool, *_: Any) -> Any:
    """A call of `launches.run`. Inductor owns the tensors, and no dispatcher lies in between."""
    from torch._inductor import ir, lowering, utils
    from torch._inductor.virtualized import V

    node, fusion = V.graph.current_node, Task.parse(text).fusion
    like, pitch = node.meta["val"], fusion.get(OutputPitch)
    n, channels, *space = size = utils.convert_shape_to_inductor(like.shape)
    strides = dense_strides((n, pitch.channels if pitch else channels, *space), last)
    layout = ir.FixedLayout(like.device, like.dtype, size, list(strides))
    first = ir.ExternKernel.realize_input(inputs[0]) if Pitch in fusion else _dense(inputs[0], last)
    expand: Any = lowering.expand
    inputs = list(inputs)
    for place, operand in enumerate(fusion.operands, 2 + (Bias in fusion)):
        if operand.per == "plane":
            inputs[place] = expand(inputs[place], first.get_size()[:2])
    dense = [first, *(_dense(each, last) for each in inputs[1:])]
    if statistics := fusion.get(Statistics):
        shape, empty = [2, statistics.samples(n), channels], lowering.lowerings[_EMPTY]
        _statistics[node] = empty(shape, None, dtype=torch.float32, device=like.device)
        dense.append(ir.ExternKernel.realize_input(_statistics[node]))
    kernel = ir.ExternKernelOut(layout, dense, (text,), python_kernel_name=_KERNEL_NAME)
    if statistics:
        nowhere = ir.NoneLayout(device=like.device)
        kernel.mutation_outputs.append(ir.MutationOutput(nowhere, dense[-1], kernel))
    return ir.TensorBox.create(kernel)


def _lower_statistics(*_: Any) -> Any:
    from torch._inductor.virtualized import V

    return _statistics.pop(V.graph.current_node.args[0])
