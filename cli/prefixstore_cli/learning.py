"""What a server has learned from its traffic: learned and keep."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from prefixstore.client.learned_prefixes import LearnedInfo, learned_states, list_learned
from prefixstore.common.display import format_size
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.protocol.channel import sockets_on
from prefixstore_cli.contents import decoder
from prefixstore_cli.flags import ApiKey, AsJson, StoreDir, Url, open_admin, open_store
from prefixstore_cli.output import (
    ShownProgress,
    prompt_json,
    say_json,
    say_prompts,
    say_table,
    warn,
)

if TYPE_CHECKING:
    from prefixstore.client.building.from_learned import Kept

_START_SHOWN, _END_SHOWN = 36, 44


def learned(
    store: StoreDir = None, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """List the prefixes that a running server has learned.

    Example: prefixstore learned --json
    """
    admin = open_admin(opened := open_store(store), url, api_key)
    found = admin.learned() if admin else list_learned(sockets_on(opened.folder), decoder(opened))
    if as_json:
        say_json(found)
    elif not found:
        warn("Nothing is learned yet. That takes two requests with the same start.")
    else:
        header = ("id", "tokens", "hits", "tokens saved", "size", "last hit", "text")
        say_table(header, map(_row, found))


def _row(info: LearnedInfo) -> tuple[object, ...]:
    salted = "(salted) " if info.salted else ""
    adapter = f"(adapter {info.adapter}) " if info.adapter else ""
    figures = (info.tokens, info.hits, info.tokens_saved, format_size(info.bytes))
    text = f"{info.start[:_START_SHOWN]} … {info.end[-_END_SHOWN:]}"
    return (info.id, *figures, _ago(info.seconds_since_hit), salted + adapter + text)


def _ago(seconds: int | None) -> str:
    if seconds is None:
        return "never"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit} ago"
    return f"{seconds} s ago"


def keep(
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID...]", help="As `learned` lists them.")
    ] = None,
    every: Annotated[
        bool,
        Option("--all", help="Of all that are still in use, keep the text before any user's turn."),
    ] = False,
    store: StoreDir = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: learned-ID.")
    ] = None,
    common: Annotated[
        bool, Option("--common", help="All tenants share it. A salted prefix needs this.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Register learned prefixes, so that they outlast a restart and can be pushed.

    Example: prefixstore keep 3f9a1c02d7 --name support
    """
    from prefixstore.client.building.from_learned import FromLearned
    from prefixstore.server.launch.target import Target, client_for, server_to_ask

    if bool(ids) == every:
        raise UsageError("Give either ids or --all. `prefixstore learned` lists the ids.")
    admin = open_admin(opened := open_store(store), url, api_key)
    results: Sequence[Kept]
    with ShownProgress() as progress:
        if admin:
            results = (
                admin.keep(ids, name, common) if ids else admin.keep_all(name, common, progress)
            )
        else:
            from_learned = FromLearned(opened, sockets_on(opened.folder), name, common, progress)
            if ids:
                results = from_learned.these(ids)
            elif server := server_to_ask(opened, Target(url)):
                results = from_learned.before_users(client_for(opened, server.url, api_key))
            else:
                learned_states(from_learned.engines)  # if none learns, that is the thing to say
                raise PrefixStoreError(
                    "--all needs the server's templates, to tell users' words from the rest. Name "
                    "the server with --url. In a program with an `LLM` object, call "
                    "PrefixStore.keep(llm)."
                )
    if not results:
        warn("Nothing was kept.")
    _report(results, as_json)


def _report(results: Sequence["Kept"], as_json: bool) -> None:
    if as_json:
        say_json([_as_json(each) for each in results])
    elif results:
        say_prompts((each.prompt, _outcome(each)) for each in results)
    for each in results:
        for warning in each.warnings:
            warn(f"Warning for {each.prompt.name}: {warning}")


def _outcome(kept: "Kept") -> str:
    status = "built" if kept.built else "unchanged" if kept.prompt.tokens else "stored, no state"
    first, *others = kept.learned_from
    return f"{status}, from {first}" + (f" and {len(others):,} more" if others else "")


def _as_json(kept: "Kept") -> dict[str, object]:
    outcome = {"built": kept.built, "warnings": kept.warnings, "learned_from": kept.learned_from}
    return prompt_json(kept.prompt) | outcome
