"""DTensors. Importing their module takes a second, so nothing here does until it meets one."""

from cuperm._dynamo import is_imported


def is_dtensor(x: object) -> bool:
    if not is_imported("torch.distributed.tensor"):
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(x, DTensor)
