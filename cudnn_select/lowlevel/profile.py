"""Device profiles, with which cuDNN ranks engines and builds plans for a GPU that is not there."""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

from ..errors import ArgumentError, CudnnError, InstallationError
from .backend import Descriptor
from .backend_enums import Attr, Kind
from .handle import Handle
from .installation import too_old
from .library import version


def _blank() -> Descriptor:
    try:
        return Descriptor(Kind.DEVICEPROP)
    except CudnnError:
        if reason := too_old(version()):
            raise InstallationError(f"there are no device profiles: {reason}") from None
        raise


class DeviceProfile:
    """cuDNN's description of a GPU, from its JSON text.

    Engines that are compiled at run time need the driver, so a profile does not list them.
    """

    def __init__(self, text: str) -> None:
        try:
            self.properties: dict[str, Any] = json.loads(text)
            self.name = str(self.properties["deviceName"])
        except (ValueError, TypeError, KeyError):
            raise ArgumentError(
                "a device profile is a JSON object with a deviceName, as `to_json` writes it"
            ) from None
        self.descriptor = _blank()
        self.descriptor.set_text(Attr.DEVICEPROP_JSON_REPRESENTATION, text).finalize()

    @classmethod
    def of(cls, handle: Handle, *, memory_bus_width: int | None = None) -> DeviceProfile:
        """The profile of the handle's GPU.

        Later cuDNN releases demand the bus width, in bits, which earlier ones do not write.
        """
        descriptor = _blank().link(Attr.DEVICEPROP_HANDLE, handle).finalize()
        properties = json.loads(descriptor.get_text(Attr.DEVICEPROP_JSON_REPRESENTATION))
        if memory_bus_width is not None:
            properties["memoryBusWidth"] = memory_bus_width
        return cls(json.dumps(properties))

    @classmethod
    def bundled(cls) -> DeviceProfile:
        """The profile of an NVIDIA H200, which comes with the package."""
        return cls(resources.files(__package__).joinpath("h200.json").read_text())

    def to_json(self) -> str:
        return json.dumps(self.properties)

    def __repr__(self) -> str:
        return f"<DeviceProfile {self.name}>"
