"""Index tables in device memory."""

from cuperm._runtime.lasting import LastingMemory, free_retired
from cuperm._runtime.protocols import Device, DeviceArrays
from cuperm._runtime.source import TableSource


class DeviceTable(LastingMemory):
    def __init__(
        self, indices: TableSource, library: DeviceArrays, device: Device, is_warm: bool
    ) -> None:
        super().__init__(device, stream := library.stream(device.index))
        is_capturing = device.is_capturing(stream)
        # One call before a capture is enough, even if this one wants another table.
        if is_capturing and not is_warm:
            raise RuntimeError(
                "this permutation's table is not on the GPU yet, and cannot be sent during a "
                "CUDA graph capture; call the permutation once before the capture"
            )
        values = indices.values()
        with device.current():
            if is_capturing:
                self._memory, self.address = device.upload_beside_capture(values)
                return
            free_retired()
            self._memory, self.address = library.allocate(values.nbytes, device.index, lasting=True)
            device.upload(values, self.address, stream)


def table_on(
    device: Device, indices: TableSource, library: DeviceArrays, is_warm: bool
) -> DeviceTable:
    tables, key = indices.static.tables, (device, indices.table.format)
    found: DeviceTable | None = tables.get(key)
    return found or tables.setdefault(key, DeviceTable(indices, library, device, is_warm))
