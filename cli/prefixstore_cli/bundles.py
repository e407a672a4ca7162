"""Moving a store's contents: push and pull."""

import ctypes
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from prefixstore.common.display import count, format_size
from prefixstore_cli.flags import AsJson, StoreDir, TrustSettings, open_store
from prefixstore_cli.output import ShownProgress, say, say_json

if TYPE_CHECKING:
    from prefixstore.store.bundles.staging import Transferred

BundleUrl = Annotated[str, Argument(metavar="URL", help="A folder, or s3://, gs:// or az://.")]


def push(
    url: BundleUrl,
    store: StoreDir = None,
    prune: Annotated[
        bool, Option("--prune", help="Leave out prompts and states that this store lacks.")
    ] = False,
    repair: Annotated[
        bool, Option("--repair", help="Check the objects already there, and replace bad ones.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Publish the store's prompts and states to a folder or a bucket, as a new version.

    Example: prefixstore push s3://my-bucket/prompts
    """
    from prefixstore.store.bundles import push as job

    with ShownProgress() as progress:
        done = job.push(open_store(store), url, prune, repair, progress)
    _report("Pushed", done, as_json)


def pull(
    url: BundleUrl,
    store: StoreDir = None,
    version: Annotated[
        int | None, Option(min=1, metavar="N", help="An earlier version, to roll back.")
    ] = None,
    prune: Annotated[bool, Option("--prune", help="Remove prompts that the bundle lacks.")] = False,
    trust_settings: TrustSettings = False,
    as_json: AsJson = False,
) -> None:
    """Bring what `push` published into the store. Running servers pick them up.

    Example: prefixstore pull s3://my-bucket/prompts --version 3 --prune
    """
    from prefixstore.store.bundles import pull as job

    _reuse_freed_memory()
    with ShownProgress() as progress:
        done = job.pull(open_store(store), url, version, prune, trust_settings, progress)
    _report("Pulled", done, as_json)


def _reuse_freed_memory() -> None:
    """glibc hands each chunk's buffer back to the system, and a third of a pull then goes on page
    faults. This is for the whole process, so it is the command's business, not the library's."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with suppress(AttributeError):  # another C library
        for option, value in ((trim_threshold, 2**28), (mmap_threshold, 2**25), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _report(verb: str, done: "Transferred", as_json: bool) -> None:
    if as_json:
        say_json(done)
        return
    say(
        f"{verb} version {done.version}, {count(done.prompts, 'prompt')}: copied "
        f"{count(done.chunks_copied, 'chunk')} ({format_size(done.bytes_copied)}), "
        f"{done.chunks_skipped:,} already there."
    )
    if done.replaced:
        say(f"Replaced the text of: {', '.join(done.replaced)}")


def versions(
    url: BundleUrl,
    limit: Annotated[int, Option(min=1, metavar="N", help="Only the latest N.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the versions that `push` published, and what changed in each.

    Example: prefixstore versions s3://my-bucket/prompts
    """
    from prefixstore.store.bundles.history import history

    found = history(url, limit, ShownProgress())
    if as_json:
        say_json(found)
        return
    for each in found:
        held = f"{each.created}, {count(each.prompts, 'prompt')}"
        say(f"Version {each.version}: {'damaged' if each.damaged else held}")
        for what, names in (
            ("added", each.added),
            ("new text", each.changed),
            ("new flags or states", each.updated),
            ("removed", each.removed),
            ("new settings", ["the model, vLLM arguments or budgets"] if each.settings else []),
        ):
            if names:
                more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
                say(f"  {what}: {', '.join(names[:10])}{more}")
