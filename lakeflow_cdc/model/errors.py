"""Every error that the product raises on purpose. A message gives the cause, then the remedy."""

from lakeflow_cdc.model.text.printable import printable


class LakeflowError(Exception):
    """The base class of all of lakeflow-cdc's errors."""

    def __str__(self) -> str:
        return printable(*self.args)


class ConfigError(LakeflowError):
    """The pipeline file, or something that it names, is not usable."""


class JobError(LakeflowError):
    """An error that ends the job, whichever table the job was working on."""


class SourceError(JobError):
    """The source is not usable until a person changes something."""


class TransientError(LakeflowError):
    """A connection failed or timed out. The same call may work later."""


class RetryableTableError(LakeflowError):
    """A retryable error of one table: it looks like an outage, but the other tables could continue."""


class FencedError(JobError):
    """Another job has taken over from this one."""


class FellBehindError(LakeflowError):
    """Changes that a consumer had yet to get are no longer kept."""


class TableError(LakeflowError):
    """One table cannot be replicated. The other tables can continue."""


class OutdatedError(TableError):
    """A table's copy cannot be kept equal to its source, so the table needs a new copy."""


class DeniedError(TableError):
    """The database user may not read a table. A grant repairs that, so the table is retried automatically."""
