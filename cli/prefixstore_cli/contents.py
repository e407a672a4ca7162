"""The quick commands: list, show, remove and config."""

import json
from typing import Annotated

from typer import Argument

from prefixstore.display import count, format_size
from prefixstore.store.bindings import Engine
from prefixstore.store.store import require_prompt
from prefixstore.store.summary import describe, describe_best, summarise
from prefixstore_cli.options import (
    AsJson,
    DeviceBudget,
    HostBudget,
    StoreDir,
    connector_options,
    open_store,
)
from prefixstore_cli.output import prompt_json, say, say_json, say_prompts, say_stops, warn


def list_prompts(store: StoreDir = None, as_json: AsJson = False) -> None:
    """List the registered prompts.

    Example: prefixstore list --json
    """
    opened = open_store(store)
    prompts = summarise(opened)
    if as_json:
        say_json([*map(prompt_json, prompts)])
    elif prompts:
        say_prompts((info, "" if info.tokens else "no state") for info in prompts)
    else:
        warn(f"No prompts in {opened.path}. Add one with `prefixstore register FILE`.")


def show(
    name: Annotated[str, Argument(metavar="NAME", help="The prompt's name.")],
    store: StoreDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a prompt's text, its stops and its states on each engine.

    Example: prefixstore show intent
    """
    with open_store(store).read() as txn:
        prompt, known = require_prompt(txn, name), txn.fingerprints()
        info = describe_best(txn, prompt, Engine.of_last_build(txn.settings()), known)
        engines = [
            (known[binding.fingerprint], describe(txn, prompt, binding, known))
            for binding in txn.bindings(prompt.name)
            if binding.fingerprint in known
        ]
    if as_json:
        states = [
            {"fingerprint": each.id, "tokens": on.tokens, "bytes": on.bytes, "engine": each.fields}
            for each, on in engines
        ]
        say_json(prompt_json(info) | {"source": prompt.request(), "states": states})
        return
    say_prompts([(info, "" if info.tokens else "no state")])
    say_stops(info)
    say()
    for each, on in engines:
        engine = ", ".join(each.fields.get(field, "?") for field in ("vllm", "dtype", "device"))
        size = f"{count(on.tokens, 'token')}, {format_size(on.bytes)}, {count(each.ranks, 'rank')}"
        say(f"Fingerprint {each.id[:12]} (vLLM {engine}): {size}")
    for field, value in prompt.request().items():
        for part in value if field == "messages" else [{"role": field, "content": value}]:
            content = part.get("content")
            text = (
                content
                if isinstance(content, str)
                else json.dumps(content or part, ensure_ascii=False)
            )
            say(f"\n[{part['role']}]\n" + text.replace("\r\n", "\n").rstrip("\n"))


def remove(
    names: Annotated[list[str], Argument(metavar="NAME...", help="The prompts' names.")],
    store: StoreDir = None,
) -> None:
    """Remove prompts and their states. Running servers stop using them.

    Example: prefixstore remove intent
    """
    open_store(store).remove(names)
    say(f"Removed {', '.join(names)}.")


def config(
    store: StoreDir = None, device_budget: DeviceBudget = None, host_budget: HostBudget = None
) -> None:
    """Print the value of --kv-transfer-config for a plain `vllm serve`.

    Example: vllm serve MODEL --kv-transfer-config "$(prefixstore config)"
    """
    opened = open_store(store)
    options = connector_options(opened, opened.settings(), device_budget, host_budget)
    print(json.dumps(options.kv_transfer_config()))
