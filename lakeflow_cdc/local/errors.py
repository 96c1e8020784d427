"""The error for a missing installation."""

from lakeflow_cdc.model.errors import ConfigError, JobError


class NotInstalledError(ConfigError, JobError):
    """A package or a setting that this machine needs is missing.

    This is a JobError because Spark may start while a job works on one table, and that table must not get the blame.
    """
