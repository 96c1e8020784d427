"""Every error that the product raises on purpose. A message gives the cause, then the remedy."""

from lakeflow_cdc.model.text.printable import printable


class LakeflowError(Exception):
    """The root of all of them."""

    def __str__(self) -> str:
        return printable(*self.args)


class ConfigError(LakeflowError):
    """The pipeline file, or something that it names, is not usable."""


class JobError(LakeflowError):
    """It ends the job, whichever table was at work."""


class SourceError(JobError):
    """The source is not usable until a person changes something."""


class TransientError(LakeflowError):
    """A connection failed or timed out. The same call may work later."""


class PassingError(LakeflowError):
    """One table's error that reads like an outage, but came while the others could go on."""


class FencedError(JobError):
    """Another job has taken over from this one."""


class FellBehindError(LakeflowError):
    """Changes that a consumer had yet to get are no longer kept."""


class TableError(LakeflowError):
    """One table cannot be replicated. The others can go on."""


class OutdatedError(TableError):
    """A copy of a table cannot be kept equal to its source. A new one can."""


class DeniedError(TableError):
    """The user may not read a table. A grant ends that, so it is tried again by itself."""
