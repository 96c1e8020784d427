"""The results of `reload` and `teardown`, as text."""

from typing import TYPE_CHECKING

from lakeflow_cdc.cli.render import grid
from lakeflow_cdc.model.text.printable import lines

if TYPE_CHECKING:
    from lakeflow_cdc.ops.reload import Reload
    from lakeflow_cdc.ops.teardown.results import Teardown


def reload(result: "Reload") -> str:
    if not result.jobs:
        return lines(
            f"No job is running with the state at {result.state}, so nothing was reloaded.",
            "If you have changed `name`, `state` or `sink.path`, undo that: a running job cannot change them.",
        )
    rows = [(", ".join(job.jobs), job.host, str(job.pid), job.outcome, job.file_version or "") for job in result.jobs]
    causes = [f"{', '.join(job.jobs)} on {job.host}: {job.cause}" for job in result.jobs if job.cause]
    return lines(grid(("jobs", "host", "pid", "outcome", "file"), rows), *[""] * bool(causes), *causes)


def teardown(result: "Teardown") -> str:
    if not result.items:
        return lines("There is nothing to delete.", *result.left)
    listed = grid(("kind", "name"), [(item.kind, item.name) for item in result.items])
    if result.deleted:
        return lines("Deleted:", listed, *[""] * bool(result.left), *result.left)
    return lines("This would delete:", listed, "", *result.left, "Nothing was deleted. To delete it, add --yes.")
