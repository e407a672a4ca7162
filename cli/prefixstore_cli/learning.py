"""What a server has learned from its traffic: learned and keep."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from prefixstore.display import count, format_size
from prefixstore.errors import UsageError
from prefixstore_cli.building import report
from prefixstore_cli.contents import decoder
from prefixstore_cli.flags import AsJson, StoreDir, Url, open_admin, open_store
from prefixstore_cli.output import ShownProgress, say_json, say_table, warn

if TYPE_CHECKING:
    from prefixstore.building.from_learned import LearnedInfo


def learned(store: StoreDir = None, url: Url = None, as_json: AsJson = False) -> None:
    """List the prefixes that a running server has learned.

    Example: prefixstore learned --json
    """
    from prefixstore.building import from_learned as job
    from prefixstore.control.channel import sockets_on

    admin = open_admin(opened := open_store(store), url)
    found = (
        admin.learned() if admin else job.list_learned(sockets_on(opened.folder), decoder(opened))
    )
    if as_json:
        say_json(found)
    elif not found:
        warn("Nothing is learned yet. That takes two requests with the same start.")
    else:
        header = ("id", "tokens", "hits", "tokens saved", "cost", "size", "starts")
        say_table(header, map(_row, found))


def _row(info: "LearnedInfo") -> tuple[object, ...]:
    salted = "(salted) " if info.salted else ""
    adapter = f"(adapter {info.adapter}) " if info.adapter else ""
    figures = (info.tokens, info.hits, info.tokens_saved, info.cost, format_size(info.bytes))
    return (info.id, *figures, salted + adapter + info.start[:70])


def keep(
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID...]", help="As `learned` lists them.")
    ] = None,
    every: Annotated[
        bool, Option("--all", help="Keep all of them. Salted ones only with --common.")
    ] = False,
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
    from prefixstore.building import from_learned as job
    from prefixstore.control.channel import sockets_on

    if bool(ids) == every:
        raise UsageError("Give either ids or --all. `prefixstore learned` lists the ids.")
    admin = open_admin(opened := open_store(store), url)
    if not ids:
        found = admin.learned() if admin else job.list_learned(sockets_on(opened.folder), str)
        ids = [each.id for each in found if common or not each.salted]
        if left_out := len(found) - len(ids):
            warn(f"Left out {count(left_out, 'salted one')}. --common keeps them, for all.")
    with ShownProgress() as progress:
        if not ids:
            warn("There is nothing to keep.")
            results = []
        elif admin:
            results = admin.keep(ids, name, common)
        else:
            prompts = job.prompts_to_keep(opened, sockets_on(opened.folder), ids, name, common)
            results = job.keep(opened, prompts, progress)
    if results or as_json:
        report(results, as_json)
