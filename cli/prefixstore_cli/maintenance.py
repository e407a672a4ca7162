"""Looking after a store: verify and gc."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from prefixstore.control import presence, spool
from prefixstore.display import count, format_size
from prefixstore.errors import UsageError
from prefixstore.options import ConnectorOptions
from prefixstore.store import repair as repairs
from prefixstore.store.garbage import collect
from prefixstore.store.store import Store
from prefixstore_cli.flags import (
    ApiKey,
    AsJson,
    OwnEngine,
    StoreDir,
    Url,
    open_store,
)
from prefixstore_cli.output import ShownProgress, say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.diagnose.verify_prompts import Agreement
    from prefixstore.diagnose.verify_requests import Changes
    from prefixstore.launch.target import Target


def verify(
    store: StoreDir = None,
    deep: Annotated[bool, Option("--deep", help="Read and check every byte.")] = False,
    repair: Annotated[
        bool, Option("--repair", help="Restore damaged prompts and drop damaged states.")
    ] = False,
    answers: Annotated[
        bool, Option("--answers", help="Run each prompt with and without its state, and compare.")
    ] = False,
    requests: Annotated[
        str | None,
        Option(metavar="FILE", help="With --answers: compare on these requests, as in a log."),
    ] = None,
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
    if (url or own_engine or requests) and not answers:
        raise UsageError("--url, --own-engine and --requests are for --answers. Add --answers.")
    opened = open_store(store)
    opened.folder.require()
    if repair and url:
        from prefixstore.launch.target import Target, require_shared

        require_shared(opened, Target(url, api_key))
    found = (repairs.repair if repair else repairs.find_damage)(opened, deep)
    damaged = bool(found.problems) and not repair
    remedy = opened.folder.command("verify --deep --repair") if damaged else None
    agreements: list[Agreement] = []
    changes = None
    if answers and not damaged:
        from prefixstore.launch.target import Target

        target = Target(url, api_key, own_engine=own_engine)
        agreements, changes = _compare(opened, target, tolerance, requests)
    ok = not damaged and all(each.ok for each in agreements) and (not changes or changes.ok)
    if as_json:
        report = {"ok": ok, "problems": found.problems, "repair": remedy, "answers": agreements}
        say_json(report | ({"requests": changes} if changes else {}))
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
        header = ("prompt", "cached tokens", "largest log-prob difference", "")
        say_table(header, map(_agreement_row, agreements))
        say(f"Rounding alone gives small differences. A wrong state gives more than {tolerance}.")
    if changes:
        _say_changes(changes)
    raise Exit(int(not ok))


def _compare(
    store: Store, target: "Target", tolerance: float, requests: str | None
) -> "tuple[list[Agreement], Changes | None]":
    from prefixstore.diagnose.verify_prompts import compare_answers
    from prefixstore.diagnose.verify_requests import read_inputs, replay
    from prefixstore.launch.target import own_server, running_server

    settings = target.settings(store.settings())
    with ShownProgress() as progress, ExitStack() as stack:
        inputs = read_inputs(requests, progress) if requests else []
        client = running_server(store, target, same_engine=True)
        options = ConnectorOptions(store.path, host_budget=settings.host_budget)
        client = client or stack.enter_context(own_server(settings, options, progress)).frontend
        if inputs:
            return [], replay(client, store.folder, inputs, progress)
        return compare_answers(store, client, tolerance, progress), None


def _agreement_row(each: "Agreement") -> tuple[object, ...]:
    verdict = "ok" if each.ok else "FAILED: register it with --force, and see `prefixstore explain`"
    return each.name, each.cached_tokens, f"{each.max_logprob_difference:.4f}", verdict


def _say_changes(found: "Changes") -> None:
    others = [f"{number:,} missed ({reason})" for reason, number in found.misses.items()]
    if found.refused:
        others.append(f"{found.refused:,} refused by vLLM")
    say(", ".join([f"{found.hits:,} of {count(found.inputs, 'input')} hit", *others]) + ".")
    if not found.hits:
        say("FAILED: there is nothing to compare. `prefixstore explain` says why one misses.")
        return
    rows = (
        ("a hit and a cold run", found.changed),
        ("two cold runs, chunked differently", found.changed_cold),
    )
    say_table(
        ("answers that differ between", "", ""), ((*r, f"{r[1] / found.hits:.1%}") for r in rows)
    )
    if found.paused < found.hits:
        say(f"The engine let only {found.paused:,} of the second cold runs be chunked differently.")
    if found.ok:
        say("ok: the store changes no more answers than rounding does.")
    else:
        say("FAILED: the store changes more answers than rounding does. Register with --force.")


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
    running = [
        i for s in presence.servers(opened.folder) if s.fingerprint for i in s.fingerprint.ids
    ]
    if not dry_run:
        opened.folder.require()
        spool.clear_abandoned(opened.folder)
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
