"""The operators that we put into a graph, and what Inductor makes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ....problem import dense_strides
from ..task import Task, Tensor
from . import launches


def _in_order(like: Tensor, shape: Any, last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(tuple(shape), last))


def _fake_result(
    inputs: list[Tensor], text: str, _: bool, like: Tensor | None, says_last: bool
) -> Tensor:
    """It says that it has the order of the node that it replaces, as Inductor's convolutions do."""
    geometry = Task.parse(text).spec.geometry
    like = torch.convolution(inputs[0], inputs[1], None, *geometry) if like is None else like
    return _in_order(inputs[0], like.shape, says_last)


@functools.cache
def operators() -> tuple[Any, Any, Any, object]:
    """A pass, a tensor in a memory order, and a subgraph's input. They exist only to be lowered."""
    library: Any = torch.library.Library("cudnn_select", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(
        "site(Tensor[] inputs, str task, bool last, Tensor? like, bool says_last) -> Tensor"
    )
    library.define("ordered(Tensor tensor, bool last) -> Tensor")
    library.define("lent(Tensor tensor) -> Tensor")
    lent = torch.ops.cudnn_select.lent.default
    site, ordered = torch.ops.cudnn_select.site.default, torch.ops.cudnn_select.ordered.default
    torch.library.register_fake(site, _fake_result, lib=library)
    torch.library.register_fake(ordered, lambda t, last: _in_order(t, t.shape, last), lib=library)
    torch.library.register_fake(
        lent, lambda t: t.new_empty_strided(t.shape, t.stride()), lib=library
    )
    _lower_to_lent(lent)
    _lower_to_call(site, launches.run)
    _lower_to_order(ordered)
    return site, ordered, lent, library


def _dense(tensor: Any, last: bool) -> Any:
    from torch._inductor import ir

    strides = dense_strides(tuple(tensor.get_size()), last and len(tensor.get_size()) > 2)
    tensor = ir.ExternKernel.realize_input(tensor)
    return ir.ExternKernel.require_exact_strides(tensor, strides)


def _lower_to_order(operator: Any) -> None:
    """Have ``operator(tensor, last)`` be that tensor, written in that order in the first place."""
    from torch._inductor import ir, lowering

    def lower(tensor: Any, last: bool) -> Any:
        dense = _dense(tensor, last)
        return dense if isinstance(dense, ir.TensorBox) else ir.TensorBox(dense)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def _lower_to_lent(operator: Any) -> None:
    """Have ``operator(tensor)`` be that tensor, as it was traced, in memory that is not reused."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(tensor: Any) -> Any:
        constrain: Any = lowering.constrain_to_fake_tensor
        tensor = ir.ExternKernel.realize_input(constrain(tensor, V.graph.current_node.meta["val"]))
        V.graph.never_reuse_buffers.add(tensor.get_name())
        return tensor if isinstance(tensor, ir.TensorBox) else ir.TensorBox(tensor)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def _lower_to_call(operator: Any, function: Callable[..., None]) -> None:
    """Have ``operator(inputs, text, last, ...)`` call ``function(*inputs, text, out=...)``.

    Inductor owns all the tensors, and the call goes through no dispatcher.
    """
    from torch._inductor import ir, lowering, select_algorithm, utils
    from torch._inductor.virtualized import V

    def lower(inputs: list[Any], text: str, last: bool, *_: Any) -> Any:
        like = V.graph.current_node.meta["val"]
        size = utils.convert_shape_to_inductor(like.shape)
        layout = ir.FixedLayout(like.device, like.dtype, size, dense_strides(tuple(size), last))
        dense, name = [_dense(each, last) for each in inputs], "extern_kernels.cudnn_select"
        return ir.TensorBox.create(
            ir.ExternKernelOut(layout, dense, (text,), python_kernel_name=name)
        )

    vars(select_algorithm.extern_kernels)["cudnn_select"] = function
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
