"""The commands that build states: register, apply and serve."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from prefixstore.errors import DamageError, PrefixStoreError, UsageError
from prefixstore.prompts.files import read_prompts
from prefixstore.store.records import Settings
from prefixstore.store.repair import repair_and_report
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered
from prefixstore_cli.options import (
    ApiKey,
    AsJson,
    DeviceBudget,
    HostBudget,
    Model,
    OwnEngine,
    Raw,
    StoreDir,
    TrustSettings,
    Url,
    connector_options,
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


def register(
    context: Context,
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Text or JSON files, folders, or - for standard input."),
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
    prompts = read_prompts(files, name=name, raw=raw, pin=pin, common=common, adapter=adapter)
    from prefixstore.build import service
    from prefixstore.server.target import Target, engine_source

    opened, target = open_store(store), Target(url, api_key, model, context.obj, own_engine)
    settings = target.settings(service.prepare(opened, prompts))
    with ShownProgress() as progress:
        engine = engine_source(opened, settings, target, progress)
        results = service.register(opened, prompts, settings, engine, force, progress=progress)
    if as_json:
        say_json([_flat(result) for result in results])
    _report(results, table=not as_json)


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
    url: Url = None,
    api_key: ApiKey = None,
    own_engine: OwnEngine = False,
    as_json: AsJson = False,
) -> None:
    """Make the store match a manifest.

    A manifest has `model`, and may have `vllm_args`, `device_budget` and `host_budget`. Each
    `[[prompt]]` table has `file`, and may have `name`, `raw`, `pin`, `common` and `adapter`.

    Example: prefixstore apply prefixstore.toml --prune
    """
    from prefixstore.build import manifests, service
    from prefixstore.prompts.manifest import read_manifest
    from prefixstore.server.target import Target, engine_source

    wanted, opened = read_manifest(manifest), open_store(store)
    if acting := not (dry_run or check):
        service.prepare(opened, wanted.prompts)
    changes = manifests.compare(opened, wanted, manifest)
    removed = changes.extra if prune else []
    results: list[Registered] = []
    if acting:
        with ShownProgress() as progress:
            target = Target(url, api_key, own_engine=own_engine)
            engine = engine_source(opened, changes.wanted, target, progress)
            results = service.register(
                opened, wanted.prompts, changes.wanted, engine, remove=removed, progress=progress
            )
    actions = {
        "add": changes.add,
        "change": changes.change,
        "build": changes.build,
        "remove": removed,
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
    _report(results, table=bool(results) and not as_json)
    raise Exit(int(check and differs))


def serve(
    context: Context,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL] [VLLM_ARGS]...", help="Added to the remembered ones."),
    ] = None,
    store: StoreDir = None,
    device_budget: DeviceBudget = None,
    host_budget: HostBudget = None,
    pull: Annotated[str | None, Option(metavar="URL", help="Pull this bundle first.")] = None,
    trust_settings: TrustSettings = False,
) -> None:
    """Run vLLM's OpenAI server on the store. Missing states are built before it is healthy.

    Example: prefixstore serve --port 8000 --device-budget 2GiB
    """
    from prefixstore import arguments
    from prefixstore.server import serve as job
    from prefixstore.server.commandline import expanded, merged
    from prefixstore.server.models import require_model
    from prefixstore.server.target import Target
    from prefixstore.versions import installed_vllm

    given = [*(words or ()), *(context.obj or ())]
    model = given.pop(0) if given and not given[0].startswith("-") else None
    config = arguments.located(arguments.value(given, "--config") or "", Path())
    given = expanded(given)
    model = model or arguments.value(given, "--model")
    if trust_settings and not pull:
        raise UsageError("--trust-settings is about a bundle. Add --pull URL, or leave it out.")
    installed_vllm()
    opened = open_store(store)
    if pull:
        _pull_if_possible(opened, pull, trust_settings)
    if opened.folder.writable():
        repair_and_report(opened)
    try:
        remembered = opened.settings()
    except DamageError:  # a read-only store cannot be mended, but its model can still be served
        if not model:
            raise
        remembered = Settings()
    settings = Target(model=model).settings(remembered)
    if settings != settings.without_secrets():
        warn(
            "Warning: the remembered vLLM arguments hold a key or token, which `register`, `apply` "
            "and `gc` erase. Give it to `serve` itself, or set VLLM_API_KEY or HF_TOKEN."
        )
    options = connector_options(opened, settings, device_budget, host_budget)
    vllm_args = merged(expanded(settings.vllm_args), given)
    in_file = arguments.value(vllm_args, "--model")
    if in_file and not model and arguments.located(in_file, Path()) != settings.model:
        warn(f"Warning: starting the remembered {settings.model}, though --config names {in_file}.")
    config = config or arguments.value(settings.vllm_args, "--config") or ""
    require_model(settings.model, vllm_args)
    opened.folder.create()
    raise Exit(job.serve(model or settings.model, vllm_args, options, config))


def _pull_if_possible(store: Store, url: str, trust_settings: bool) -> None:
    """An outage of the bundle's host must not keep down a server that has prompts to serve."""
    from prefixstore.bundles.pull import pull

    with ShownProgress() as progress:
        try:
            pulled = pull(store, url, trust_settings=trust_settings, progress=progress)
        except PrefixStoreError as error:
            with store.read() as txn:
                if isinstance(error, UsageError) or not txn.names(limit=1):
                    raise
            progress.note(f"Warning: serving what the store holds, as the pull failed. {error}")
            return
        progress.note(f"Pulled version {pulled.version}.")
        if pulled.replaced:
            progress.note(f"Replaced the text of: {', '.join(pulled.replaced)}")


def _flat(result: Registered) -> dict[str, object]:
    return prompt_json(result.prompt) | {"built": result.built, "warnings": result.warnings}


def _report(results: Sequence[Registered], table: bool) -> None:
    if table:
        say_prompts((each.prompt, "built" if each.built else "unchanged") for each in results)
        for each in results if len(results) <= _STOPS_SHOWN_FOR else ():
            say_stops(each.prompt)
    for each in results:
        for warning in each.warnings:
            warn(f"Warning for {each.prompt.name}: {warning}")
