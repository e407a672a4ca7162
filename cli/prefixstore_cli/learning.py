"""What a server has learned from its traffic: learned and keep."""

from typing import Annotated

from typer import Argument, Option

from prefixstore.display import format_size
from prefixstore_cli.building import report
from prefixstore_cli.options import AsJson, StoreDir, Url, open_admin, open_store
from prefixstore_cli.output import ShownProgress, say_json, say_table, warn


def learned(store: StoreDir = None, url: Url = None, as_json: AsJson = False) -> None:
    """List the prefixes that a running `serve --learn` holds.

    Example: prefixstore learned --json
    """
    from prefixstore.building import keeping as job
    from prefixstore.control.channel import sockets_on

    admin = open_admin(opened := open_store(store), url)
    found = admin.learned() if admin else job.list_learned(sockets_on(opened.folder))
    if as_json:
        say_json(found)
    elif not found:
        warn("Nothing is learned yet. That takes two different requests with the same start.")
    else:
        rows = []
        for each in found:
            notes = "(salted) " * each.salted + (
                f"(adapter {each.adapter}) " if each.adapter else ""
            )
            figures = (each.tokens, each.hits, each.tokens_saved, format_size(each.bytes))
            rows.append((each.id, *figures, notes + each.start[:70]))
        say_table(("id", "tokens", "hits", "tokens saved", "size", "starts"), rows)


def keep(
    ids: Annotated[list[str], Argument(metavar="ID...", help="As `learned` lists them.")],
    store: StoreDir = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: learned-ID.")
    ] = None,
    common: Annotated[
        bool, Option("--common", help="All tenants share it. A salted prefix needs this.")
    ] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Register learned prefixes, so that they outlast a restart and can be pushed.

    Example: prefixstore keep 3f9a1c02d7 --name support
    """
    from prefixstore.building import keeping as job
    from prefixstore.control.channel import sockets_on

    with ShownProgress() as progress:
        if admin := open_admin(opened := open_store(store), url):
            results = admin.keep(ids, name, common)
        else:
            prompts = job.prompts_to_keep(opened, sockets_on(opened.folder), ids, name, common)
            results = job.keep(opened, prompts, progress)
    report(results, as_json)
