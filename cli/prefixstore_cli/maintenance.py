"""Looking after a store: verify and gc."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from prefixstore.common.display import count, format_size
from prefixstore.common.errors import UsageError
from prefixstore.common.options import ConnectorOptions
from prefixstore.common.progress import Progress
from prefixstore.protocol import spool
from prefixstore.protocol.channel import sockets_on
from prefixstore.protocol.messages import GetIdentity, Identity
from prefixstore.store import repair as repairs
from prefixstore.store.garbage import collect
from prefixstore.store.store import Store
from prefixstore_cli.flags import (
    ApiKey,
    AsJson,
    OwnEngine,
    StoreDir,
    Url,
    open_admin,
    open_store,
)
from prefixstore_cli.output import ShownProgress, say, say_json, say_table, warn

if TYPE_CHECKING:
    from prefixstore.client.diagnose.verify import Verified
    from prefixstore.client.diagnose.verify_requests import Changes
    from prefixstore.client.diagnose.verify_states import Agreement
    from prefixstore.prompts.routes import Body
    from prefixstore.server.launch.target import Target

_NOTHING_TO_COMPARE = (
    "FAILED: there is nothing to compare, as no prompt is registered and no server has learned "
    "one. Register a prompt, or send traffic to `prefixstore serve --learn` first."
)


def verify(
    store: StoreDir = None,
    deep: Annotated[bool, Option("--deep", help="Read and check every byte.")] = False,
    repair: Annotated[
        bool, Option("--repair", help="Restore damaged prompts and drop damaged states.")
    ] = False,
    answers: Annotated[
        bool, Option("--answers", help="Compare answers with and without each saved prefix.")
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
    """Check the store for damage, and with --answers that hits answer rightly.

    It exits 1 on damage, on a difference, and if --answers has too little to compare.

    Example: prefixstore verify --deep --answers
    """
    from prefixstore.client.diagnose.verify import Verified
    from prefixstore.client.diagnose.verify_requests import read_inputs
    from prefixstore.server.launch.target import Target

    if (url or own_engine or requests) and not answers:
        raise UsageError("--url, --own-engine and --requests are for --answers. Add --answers.")
    opened, target = open_store(store), Target(url, api_key, own_engine=own_engine)
    target.check()
    admin = open_admin(opened, url, api_key)
    if admin and repair:
        raise UsageError("--repair works only on a store here. Run it on the server's machine.")
    with ShownProgress() as progress:
        inputs = read_inputs(requests, progress) if requests else []
        if admin:
            found = admin.verify(inputs, deep, tolerance, progress)
        else:
            opened.folder.require()
            damage = (repairs.repair if repair else repairs.find_damage)(opened, deep)
            found = Verified(damage.prompts, damage.states, damage.problems)
            if answers and (repair or not damage.problems):
                found = _with_answers(found, opened, target, inputs, tolerance, progress)
    remedy = None
    if found.problems and not repair:
        words = "verify --deep --repair"
        remedy = f"prefixstore {words}" if admin else opened.folder.command(words)
    ok = not remedy and (found.answers_agree or not answers)
    if as_json:
        report = {"ok": ok, "problems": found.problems, "repair": remedy, "answers": found.answers}
        say_json(report | ({"requests": found.requests} if found.requests else {}))
    else:
        _say_verified(found, remedy, deep, tolerance)
    if answers and not remedy and found.compared_nothing:
        warn(_NOTHING_TO_COMPARE)
    raise Exit(int(not ok))


def _with_answers(
    found: "Verified",
    store: Store,
    target: "Target",
    inputs: "list[Body]",
    tolerance: float,
    progress: Progress,
) -> "Verified":
    from prefixstore.client.frontends.live_engine import find_engines
    from prefixstore.server.launch.target import own_server, running_server

    if client := running_server(store, target, same_engine=True):
        engines = list(find_engines(store.folder, client))
        return found.with_answers(store, engines, inputs, tolerance, progress)
    if not store.names():
        return found
    settings = store.settings()
    options = ConnectorOptions(store.path, host_budget=settings.host_budget)
    with own_server(settings, options, progress) as engine:
        return found.with_answers(store, [engine], inputs, tolerance, progress)


def _say_verified(found: "Verified", remedy: str | None, deep: bool, tolerance: float) -> None:
    for problem in found.problems:
        say(problem)
    if remedy:
        say(f"To repair the store, run: {remedy}")
    elif found.problems:
        say("Repaired. `prefixstore serve`, `register` or `pull` restores any dropped states.")
    else:
        held = f"{count(found.prompts, 'prompt')} and {count(found.states, 'state')}"
        checked = "every byte" if deep else "its records, but not every byte"
        say(f"No damage in the store's {held}. Checked {checked}.")
    if found.answers:
        header = ("prompt", "cached tokens", "largest log-prob difference", "")
        say_table(header, map(_agreement_row, found.answers))
        say(f"Rounding alone gives small differences. A wrong state gives more than {tolerance}.")
    if found.requests:
        _say_changes(found.requests)


def _agreement_row(each: "Agreement") -> tuple[object, ...]:
    if not each.checked:
        return each.name, "", "", f"not checked: {each.problem}"
    verdict = "ok" if each.ok else f"FAILED: {each.problem}"
    return each.name, each.cached_tokens, f"{each.max_logprob_difference:.4f}", verdict


def _say_changes(found: "Changes") -> None:
    others = [f"{number:,} missed ({reason})" for reason, number in found.misses.items()]
    if found.refused:
        others.append(f"{found.refused:,} refused by vLLM")
    say(", ".join([f"{found.hits:,} of {count(found.inputs, 'input')} hit", *others]) + ".")
    if found.hits:
        rows = (
            ("a hit and a cold run", found.changed),
            ("two cold runs, chunked differently", found.changed_cold),
        )
        shares = ((what, number, f"{number / found.hits:.1%}", "") for what, number in rows)
        say_table(("answers that differ between", "", "", ""), shares)
    if found.paused < found.hits:
        say(f"The engine let only {found.paused:,} of the second cold runs be chunked differently.")
    say(
        "ok: hits change no more answers than rounding does."
        if found.ok
        else f"FAILED: {found.problem}"
    )


def gc(
    store: StoreDir = None,
    old: Annotated[
        bool,
        Option("--old", help="Also drop states that neither the last build nor a server uses."),
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Drop unused states and give disk space back. Safe beside a running server.

    Example: prefixstore gc --old --dry-run
    """
    opened = open_store(store)
    # An engine that does not answer is an error here, since its states would be dropped.
    engines = [each.ask(GetIdentity(), Identity) for each in sockets_on(opened.folder) if old]
    running = [name for each in engines for name in each.facts.fingerprint.ids]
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
