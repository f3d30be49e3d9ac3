"""Execution plans of the graph interface."""

from __future__ import annotations

from typing import Any

from ..errors import ArgumentError
from ..problem import ROLES
from .backend import Descriptor
from .backend_enums import Attr, Kind, Type
from .graph import TENSOR_IDS, EngineConfig, Graph
from .handle import Handle
from .library import cudnn, failure, ffi
from .native import Buffer, address
from .profile import DeviceProfile

_MOST_PACKS = 32
# Looked up once, because a call on new addresses makes a variant pack.
_new, _VOID_PP, _ADDRESSES = ffi.new, ffi.typeof("void **"), ffi.typeof("uintptr_t[6]")
_IDS = ffi.new("int64_t[]", TENSOR_IDS)
_PACK, _INT64, _VOID_PTR = int(Kind.VARIANT_PACK), int(Type.INT64), int(Type.VOID_PTR)
_UNIQUE_IDS = int(Attr.VARIANT_PACK_UNIQUE_IDS)
_POINTERS = int(Attr.VARIANT_PACK_DATA_POINTERS)
_WORKSPACE = int(Attr.VARIANT_PACK_WORKSPACE)


class Plan(Descriptor):
    """An engine configuration built for a graph, ready to run. It serves one thread at a time.

    Attributes
    ----------
    workspace_size : int
        Bytes of workspace that `execute` needs.
    """

    __slots__ = ("_execute", "_lib", "_packs", "workspace_size")

    def __init__(self, graph: Graph, config: EngineConfig) -> None:
        choices = [
            Descriptor(Kind.KNOB_CHOICE)
            .set(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, knob)
            .set(Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64, value)
            .finalize()
            for knob, value in config.knobs
        ]
        configured = Descriptor(Kind.ENGINECFG)
        configured.link(Attr.ENGINECFG_ENGINE, graph.engine(config.engine).descriptor)
        if choices:
            configured.link(Attr.ENGINECFG_KNOB_CHOICES, *choices)
        configured.finalize()
        self._begin(graph.target)
        self.link(Attr.EXECUTION_PLAN_ENGINE_CONFIG, configured)
        self._finish()

    @classmethod
    def from_json(cls, target: Handle | DeviceProfile, text: str) -> Plan:
        """Load what `to_json` wrote. The text can hold machine code: load only your own."""
        plan = cls.__new__(cls)
        plan._begin(target)
        plan.set_text(Attr.EXECUTION_PLAN_JSON_REPRESENTATION, text)
        plan._finish()
        return plan

    def _begin(self, target: Handle | DeviceProfile) -> None:
        super().__init__(Kind.EXECUTION_PLAN)
        if isinstance(target, Handle):
            self.link(Attr.EXECUTION_PLAN_HANDLE, target)
        else:
            self.link(Attr.EXECUTION_PLAN_DEVICEPROP, target.descriptor)

    def _finish(self) -> None:
        self.finalize()
        self.workspace_size = self.get_int(Attr.EXECUTION_PLAN_WORKSPACE_SIZE)
        self._packs: dict[tuple[int, ...], Any] = {}
        self._lib, self._execute = cudnn(), cudnn().cudnnBackendExecute

    def to_json(self) -> str:
        """The plan, with its compiled kernel if it has one, for this GPU model and cuDNN."""
        return self.get_text(Attr.EXECUTION_PLAN_JSON_REPRESENTATION)

    def execute(
        self,
        handle: Handle,
        x: Buffer,
        w: Buffer,
        y: Buffer,
        workspace: Buffer = None,
        *,
        bias: Buffer = None,
        residual: Buffer = None,
    ) -> None:
        """Queue the pass on the handle's stream. A gradient takes the place of its tensor."""
        size = getattr(workspace, "nbytes", 0 if workspace is None else self.workspace_size)
        if size < self.workspace_size:
            raise ArgumentError(f"workspace has {size} bytes; the plan needs {self.workspace_size}")
        if self._pointer is None:
            raise ArgumentError("this Plan is closed")
        given = {"x": x, "w": w, "y": y, "bias": bias, "residual": residual}
        tensors = (address(v, k) for k, v in given.items() if v is not None or k in ROLES)
        self.launch(handle.pointer, (*tensors, address(workspace)))

    def launch(self, handle: Any, addresses: tuple[int, ...]) -> None:
        """`execute` with nothing checked or converted, and the workspace last."""
        pack = self._packs.get(addresses) or self._pack(addresses)
        if status := self._execute(handle, self._pointer, pack):
            raise failure("cudnnBackendExecute", status)

    def _pack(self, addresses: tuple[int, ...]) -> Any:
        # Memory pools hand out the same few addresses, so their variant packs are worth keeping.
        lib, packs = self._lib, self._packs
        out, values = _new(_VOID_PP), _new(_ADDRESSES, addresses)
        if len(packs) >= _MOST_PACKS:
            self._destroy(packs.pop(next(iter(packs))))
        if status := lib.cudnnBackendCreateDescriptor(_PACK, out):
            raise failure("cudnnBackendCreateDescriptor", status)
        pack, set_attribute, count = out[0], lib.cudnnBackendSetAttribute, len(addresses) - 1
        if status := (
            set_attribute(pack, _UNIQUE_IDS, _INT64, count, _IDS)
            or set_attribute(pack, _POINTERS, _VOID_PTR, count, values)
            or set_attribute(pack, _WORKSPACE, _VOID_PTR, 1, values + count)
            or lib.cudnnBackendFinalize(pack)
        ):
            error = failure("cudnnBackendFinalize", status)
            self._destroy(pack)
            raise error
        packs[addresses] = pack
        return pack

    def close(self) -> None:
        packs = getattr(self, "_packs", {})
        while packs and self._born == self._era:
            self._destroy(packs.popitem()[1])
        super().close()
