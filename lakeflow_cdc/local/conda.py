"""Installs programs from conda-forge into the cache."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from lakeflow_cdc.local.cache import cache_folder
from lakeflow_cdc.local.errors import NotInstalledError
from lakeflow_cdc.model.errors import JobError
from lakeflow_cdc.telemetry.logs import log


def installed(package: str, version: str, beside: Sequence[str] = (), folder: Path | None = None) -> Path:
    """Return the folder that holds the package and those `beside` it, and install them first if they are missing."""
    folder = folder or cache_folder("programs")
    prefix = folder / "-".join([package, version, *beside])
    with FileLock(folder / "install.lock"):
        if not (prefix / "complete").exists():
            log.info("Installing %s %s from conda-forge into %s; this happens once", package, version, prefix)
            asyncio.run(_install(f"{package}={version}", beside, prefix))
            (prefix / "complete").touch()
    return prefix


async def _install(spec: str, beside: Sequence[str], prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise NotInstalledError(
            f"Fetching {spec} needs py-rattler. Install lakeflow-cdc with its `demo` extra."
        ) from None
    try:
        gateway = rattler.Gateway(cache_dir=cache_folder("repodata"))
        virtual = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec, *beside], gateway=gateway, virtual_packages=virtual)
        await rattler.install(records, prefix, cache_dir=cache_folder("packages"), show_progress=False)
    except Exception as error:  # rattler's errors share no other base class.
        raise JobError(f"Cannot install {spec} from conda-forge: {error}. Check the network.") from error
