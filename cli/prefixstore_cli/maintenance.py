"""Looking after a store: verify and gc."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from prefixstore.control import presence, tickets
from prefixstore.display import count, format_size
from prefixstore.errors import UsageError
from prefixstore.store import repair as repairs
from prefixstore.store.garbage import collect
from prefixstore.store.store import Store
from prefixstore_cli.options import (
    ApiKey,
    AsJson,
    OwnEngine,
    StoreDir,
    Url,
    open_store,
)
from prefixstore_cli.output import ShownProgress, say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.build.answers import Agreement
    from prefixstore.server.target import Target


def verify(
    store: StoreDir = None,
    deep: Annotated[bool, Option("--deep", help="Read and check every byte.")] = False,
    repair: Annotated[
        bool, Option("--repair", help="Restore damaged prompts and drop damaged states.")
    ] = False,
    answers: Annotated[
        bool, Option("--answers", help="Run each prompt with and without its state, and compare.")
    ] = False,
    tolerance: Annotated[
        float, Option(min=0, metavar="NATS", help="The log-probability difference that fails.")
    ] = 0.5,
    url: Url = None,
    api_key: ApiKey = None,
    own_engine: OwnEngine = False,
    as_json: AsJson = False,
) -> None:
    """Check the store, and exit 1 if it is damaged or an answer differs.

    Example: prefixstore verify --deep --answers
    """
    if (url or own_engine) and not answers:
        raise UsageError("--url and --own-engine choose the engine for --answers. Add --answers.")
    opened = open_store(store)
    opened.folder.require()
    found = (repairs.repair if repair else repairs.find_damage)(opened, deep)
    damaged = bool(found.problems) and not repair
    remedy = opened.folder.command("verify --deep --repair") if damaged else None
    agreements = []
    if answers and not damaged:
        from prefixstore.server.target import Target

        agreements = _compare(opened, Target(url, api_key, own_engine=own_engine), tolerance)
    ok = not damaged and all(each.ok for each in agreements)
    if as_json:
        say_json({"ok": ok, "problems": found.problems, "repair": remedy, "answers": agreements})
        raise Exit(int(not ok))
    for problem in found.problems:
        say(problem)
    if damaged:
        say(f"To repair the store, run: {remedy}")
    elif found.problems:
        say("Repaired. `prefixstore serve`, `register` or `pull` restores any dropped states.")
    else:
        held = f"{count(found.prompts, 'prompt')} and {count(found.states, 'state')}"
        say(f"No damage in {held}. Checked {'every byte' if deep else 'the structure'}.")
    if agreements:
        header = ("prompt", "cached tokens", "tokens agreeing", "largest log-prob difference", "")
        say_table(header, map(_agreement_row, agreements))
    raise Exit(int(not ok))


def _compare(store: Store, target: "Target", tolerance: float) -> "list[Agreement]":
    from prefixstore.build.answers import compare_answers
    from prefixstore.server.target import own_server, running_server

    settings = target.settings(store.settings())
    with ShownProgress() as progress, ExitStack() as stack:
        client = running_server(store, target, same_engine=True)
        client = client or stack.enter_context(own_server(settings, store.path, progress))
        return compare_answers(store, client, tolerance, progress)


def _agreement_row(each: "Agreement") -> tuple[object, ...]:
    verdict = "ok" if each.ok else "FAILED: register it with --force, and see `prefixstore explain`"
    agreeing = f"{each.tokens_agreeing} of {each.tokens_compared}"
    return each.name, each.cached_tokens, agreeing, f"{each.max_logprob_difference:.4f}", verdict


def gc(
    store: StoreDir = None,
    old: Annotated[
        bool,
        Option("--old", help="Also drop states that neither the last build nor a server uses."),
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Drop unused chunks and give disk space back. Safe beside a running server.

    Example: prefixstore gc --old --dry-run
    """
    opened = open_store(store)
    running = [each.fingerprint.id for each in presence.servers(opened.folder) if each.fingerprint]
    if not dry_run:
        opened.folder.require()
        tickets.clear_abandoned(opened.folder)
    done = collect(opened, old, running, dry_run)
    if as_json:
        say_json(done)
        return
    dropped = f"{count(done.states, 'state')} and {count(done.chunks, 'chunk')}"
    before, after = format_size(done.bytes_before), format_size(done.bytes_after)
    sizes = f"from {before} to {'about ' * dry_run}{after}"
    say(
        f"Would drop {dropped}, going {sizes}." if dry_run else f"Dropped {dropped}, going {sizes}."
    )
