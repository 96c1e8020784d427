"""Notices when the pipeline file has changed to hide more data than the version that a job is running with."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from lakeflow_cdc.config.limits import read_limited
from lakeflow_cdc.config.load import hiding_sections, load_content
from lakeflow_cdc.config.schema import PipelineConfig, Registry
from lakeflow_cdc.model.errors import ConfigError, JobError, TransientError

_NOT_USABLE = "The pipeline file has changed, may hide more, and is not usable."


class HidesMoreError(ConfigError, JobError):
    """The job must start again with the changed file."""


def require_current(config: PipelineConfig) -> None:
    """Raise HidesMoreError if the file hides more than `config` does. Call this before rows are sent or landed.

    If the changed file is not usable, nobody can say what it hides. The error is then transient, so the job waits.
    """
    if not (saved := config.saved):
        return
    try:
        content = read_limited(saved.file)
    except OSError:  # The file may be on another machine.
        return
    except ValueError as error:
        raise TransientError(f"{_NOT_USABLE} {error}.") from None
    try:
        if content == saved.content.get_secret_value():
            return
        if hiding_sections(content, saved.file) == hiding_sections(saved.content.get_secret_value(), saved.file):
            return
        gained = _hiding_in(content, saved.file, saved.registry) - set(_hiding(config))
    except ConfigError as error:
        cause = str(error).partition("\n")[0]
        raise TransientError(f"{_NOT_USABLE} {cause}") from None
    if gained:
        raise HidesMoreError(f"{saved.file} hides more than it did when this job started. Start the job again.")


def hides_more(config: PipelineConfig) -> bool:
    try:
        require_current(config)
    except (HidesMoreError, TransientError) as error:
        return isinstance(error, HidesMoreError)
    return False


@lru_cache(1)
def _hiding_in(content: bytes, file: Path, registry: Registry) -> set[tuple[object, ...]]:
    return set(_hiding(load_content(content, file, registry)))


def _hiding(config: PipelineConfig) -> Iterator[tuple[object, ...]]:
    """Yield one item for each setting that keeps a table, a column or rows out of the lake."""
    for name, source in config.sources.items():
        yield from (("exclude", name, glob) for glob in source.selection.exclude)
    for rule in config.rules:
        for target, layer in zip((None, *(entry.target for entry in rule.target)), rule.layers, strict=True):
            columns = layer.columns
            settings = [("include", columns.include), ("where", layer.where)]
            settings += [(key, name) for key in ("exclude", "hash") for name in getattr(columns, key)]
            yield from ((rule.match, target, key, value) for key, value in settings if value is not None)
