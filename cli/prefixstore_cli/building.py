"""The commands that build states: register and apply."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Context, Exit, Option

from prefixstore.common.errors import UsageError
from prefixstore.prompts.files import Selection, read_all
from prefixstore.prompts.served import Served
from prefixstore.store.summary import Registered, with_doubts
from prefixstore_cli.flags import (
    ApiKey,
    AsJson,
    Model,
    NoBuild,
    OwnEngine,
    Raw,
    StoreDir,
    Url,
    open_admin,
    open_store,
)
from prefixstore_cli.output import (
    ShownProgress,
    prompt_json,
    say,
    say_json,
    say_prompts,
    say_stops,
    warn,
)

# After more prompts than this, `show` gives their stops.
_STOPS_SHOWN_FOR = 20
_NAMES_SHOWN = 5


def register(
    context: Context,
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="Text files, requests as JSON, YAML or TOML, folders, or - for standard input.",
        ),
    ],
    store: StoreDir = None,
    model: Model = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: the file's stem.")
    ] = None,
    raw: Raw = False,
    pin: Annotated[bool, Option("--pin", help="Never evict it from memory.")] = False,
    common: Annotated[
        bool, Option("--common", help="All tenants share it: requests with a cache_salt hit too.")
    ] = False,
    adapter: Annotated[
        str,
        Option(metavar="NAME", help="Build it for this served LoRA adapter.", show_default=False),
    ] = "",
    force: Annotated[bool, Option("--force", help="Build again even if a state is there.")] = False,
    no_build: NoBuild = False,
    url: Url = None,
    api_key: ApiKey = None,
    own_engine: OwnEngine = False,
    as_json: AsJson = False,
) -> None:
    """Compute and store the states of prompts. Arguments after `--` go to vLLM.

    The store remembers the model and those arguments. If `prefixstore serve` is running on the
    store, the states are built in it.

    Example: prefixstore register intent.txt --model Qwen/Qwen3.5-0.8B -- --max-model-len 4096
    """
    flags = {"pin": pin, "common": common, "adapter": adapter}
    prompts, doubts = read_all([Selection(files, name, raw, flags)], pipes=True)
    from prefixstore.client.building import service
    from prefixstore.server.launch.target import Target, engine_source

    _check_no_build(no_build, force or own_engine)
    opened, target = open_store(store), Target(url, api_key, model, context.obj, own_engine)
    target.check()
    with ShownProgress() as progress:
        if admin := open_admin(opened, url, api_key):
            results = admin.change(prompts, progress, force=force, build=not no_build).prompts
        else:
            settings = target.settings(service.prepare(opened, prompts))
            engine = None if no_build else engine_source(opened, settings, target, progress)
            results = service.register(opened, prompts, settings, engine, force, progress=progress)
    report(with_doubts(results, doubts), as_json)


def apply(
    manifest: Annotated[
        str, Argument(metavar="[MANIFEST]", help="A TOML file.")
    ] = "prefixstore.toml",
    store: StoreDir = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    check: Annotated[
        bool, Option("--check", help="Like --dry-run, but exit 1 if anything would change.")
    ] = False,
    prune: Annotated[bool, Option("--prune", help="Remove prompts that it does not list.")] = False,
    no_build: NoBuild = False,
    url: Url = None,
    api_key: ApiKey = None,
    own_engine: OwnEngine = False,
    as_json: AsJson = False,
) -> None:
    """Make the store match a manifest.

    A manifest may have `model`, `vllm_args`, `device_budget`, `host_budget`, `learn` and
    `learn_budget`. Each `[[prompt]]` has `file`, and may have `name`, `raw`, `pin`, `common`
    and `adapter`.

    Example: prefixstore apply prefixstore.toml --prune
    """
    from prefixstore.client.building import manifests
    from prefixstore.prompts.manifest import no_prompts_listed, read_manifest
    from prefixstore.server.launch.target import Target, engine_source

    _check_no_build(no_build, own_engine)
    wanted, opened, dry_run = read_manifest(manifest), open_store(store), dry_run or check
    with ShownProgress() as progress:
        if admin := open_admin(opened, url, api_key):
            if prune and not wanted.lists_prompts and admin.prompts():
                raise no_prompts_listed(manifest)
            flags = {"prune": prune, "dry_run": dry_run, "build": not no_build}
            done = admin.change(wanted.prompts, progress, **flags)
        else:
            target = Target(url, api_key, own_engine=own_engine)
            done = manifests.apply(
                opened,
                wanted.prompts,
                lambda new: None if no_build else engine_source(opened, new, target, progress),
                wanted,
                prune=prune,
                dry_run=dry_run,
                progress=progress,
            )
    changes, results = done.differences, with_doubts(done.prompts, wanted.doubts)
    actions = {
        "add": changes.add,
        "change": changes.change,
        "build": [] if no_build else changes.build,
        "remove": changes.extra if prune else [],
    }
    differs = changes.settings or any(actions.values())
    if as_json:
        say_json(actions | {"settings": changes.settings, "prompts": [*map(_flat, results)]})
    else:
        for line in (f"{action} {name}" for action, names in actions.items() for name in names):
            say(line)
        if changes.settings:
            say("set the model, vLLM arguments and budgets")
        if not differs:
            say("The store matches the manifest.")
        if changes.extra and not prune:
            warn(f"Not in the manifest, and kept without --prune: {', '.join(changes.extra)}")
    changed = {*changes.add, *changes.change}
    if not as_json and (news := [e for e in results if e.built or e.prompt.name in changed]):
        _say_results(news)
    _say_warnings(results)
    raise Exit(int(check and differs))


def _check_no_build(no_build: bool, wants_engine: bool) -> None:
    if no_build and wants_engine:
        raise UsageError("--no-build uses no engine. Leave out --force and --own-engine.")


def _status(result: Registered) -> str:
    return "built" if result.built else "unchanged" if result.prompt.tokens else "stored, no state"


def _flat(result: Registered) -> dict[str, object]:
    more = {"built": result.built, "warnings": result.warnings, "serves": result.serves}
    return prompt_json(result.prompt) | {k: v for k, v in more.items() if v is not None}


def report(results: Sequence[Registered], as_json: bool) -> None:
    if as_json:
        say_json([_flat(result) for result in results])
    else:
        _say_results(results)
    _say_warnings(results)


def _say_results(results: Sequence[Registered]) -> None:
    say_prompts((each.prompt, _status(each)) for each in results)
    alike: dict[Served, list[str]] = {}
    for each in results:
        if each.serves:
            alike.setdefault(each.serves, []).append(each.prompt.name)
    for served, names in alike.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        who = ", ".join(names[:_NAMES_SHOWN]) + more
        say(f"{who}: for {', '.join(served.routes)}: {served.turn}")
    if len(results) <= _STOPS_SHOWN_FOR:
        for each in results:
            say_stops(each.prompt)


def _say_warnings(results: Sequence[Registered]) -> None:
    for each in results:
        for warning in each.warnings:
            warn(f"Warning for {each.prompt.name}: {warning}")
