"""Lists the requests that a running apply can carry out. The runtime hands it the list, since it cannot import them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lakeflow_cdc.apply.requests.protocol import Request


def request_kinds() -> "Mapping[str, type[Request[Any]]]":
    """Return every kind of request by its stored name. They are imported only now, since they import Spark."""
    from lakeflow_cdc.ops.erase.job import EraseRequest
    from lakeflow_cdc.ops.remove.job import RemoveRequest
    from lakeflow_cdc.ops.verify.repair import RepairRequest

    kinds: list[type[Request[Any]]] = [EraseRequest, RemoveRequest, RepairRequest]
    return {kind.kind: kind for kind in kinds}
