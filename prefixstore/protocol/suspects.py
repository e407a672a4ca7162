"""States that a server failed to load, noted so that the next build reads them through."""

from contextlib import suppress

from prefixstore.store.folder import RUN, Folder


def report(folder: Folder, state_id: str) -> None:
    with suppress(OSError):
        folder.write(folder.subfolder(RUN) / f"{state_id}.suspect")


def reported(folder: Folder) -> set[str]:
    return {path.stem for path in folder.path.glob(f"{RUN}/*.suspect")}


def clear(folder: Folder, state_id: str) -> None:
    with suppress(OSError):
        (folder.path / RUN / f"{state_id}.suspect").unlink()
