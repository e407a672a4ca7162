"""The quick commands: list, show, remove and config."""

import json
import shlex
from typing import Annotated

from typer import Argument, Option

from prefixstore.display import count, format_size
from prefixstore.launch.vllm_flags import launch_arguments, transfer_config, uses_rust
from prefixstore.store import summary
from prefixstore_cli.options import (
    AsJson,
    DeviceBudget,
    Follow,
    FollowInterval,
    HostBudget,
    Learn,
    LearnBudget,
    StoreDir,
    UntestedVllm,
    Url,
    connector_options,
    open_admin,
    open_store,
    with_learning,
    with_source,
)
from prefixstore_cli.output import prompt_json, say, say_json, say_prompts, say_stops, warn


def list_prompts(store: StoreDir = None, url: Url = None, as_json: AsJson = False) -> None:
    """List the registered prompts.

    Example: prefixstore list --json
    """
    admin = open_admin(opened := open_store(store), url)
    prompts = admin.prompts() if admin else summary.summarise(opened)
    if as_json:
        say_json([*map(prompt_json, prompts)])
    elif prompts:
        say_prompts((info, "" if info.tokens else "no state") for info in prompts)
    else:
        place = "that server" if admin else opened.path
        warn(f"No prompts in {place}. Add one with `prefixstore register FILE`.")


def show(
    name: Annotated[str, Argument(metavar="NAME", help="The prompt's name.")],
    store: StoreDir = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a prompt's text, its stops and its states on each engine.

    Example: prefixstore show intent
    """
    admin = open_admin(opened := open_store(store), url)
    shown = admin.show(name) if admin else summary.show(opened, name)
    if as_json:
        say_json(prompt_json(shown.prompt) | {"source": shown.source, "states": shown.states})
        return
    say_prompts([(shown.prompt, "" if shown.prompt.tokens else "no state")])
    say_stops(shown.prompt)
    say()
    for on in shown.states:
        engine = ", ".join(on.engine.get(field, "?") for field in ("vllm", "dtype", "device"))
        size = f"{count(on.tokens, 'token')}, {format_size(on.bytes)}, {count(on.ranks, 'rank')}"
        say(f"Fingerprint {on.fingerprint[:12]} (vLLM {engine}): {size}")
    for field, value in shown.source.items():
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
    url: Url = None,
) -> None:
    """Remove prompts and their states. Running servers stop using them.

    Example: prefixstore remove intent
    """
    opened = open_store(store)
    (open_admin(opened, url) or opened).remove(names)
    say(f"Removed {', '.join(names)}.")


def config(
    store: StoreDir = None,
    args: Annotated[
        bool, Option("--args", help="Print every argument that gives vLLM what `serve` has.")
    ] = False,
    beside: Annotated[
        str | None,
        Option(metavar="JSON", help="Keep this other connector: its --kv-transfer-config value."),
    ] = None,
    device_budget: DeviceBudget = None,
    host_budget: HostBudget = None,
    learn: Learn = None,
    learn_budget: LearnBudget = None,
    follow: Follow = None,
    follow_interval: FollowInterval = None,
    untested_vllm: UntestedVllm = "prove",
    as_json: AsJson = False,
) -> None:
    """Print the value of --kv-transfer-config for a plain `vllm serve`, or all its arguments.

    Example: vllm serve MODEL $(prefixstore config --args --follow s3://my-bucket/prompts)
    """
    opened = open_store(store)
    options = connector_options(opened, opened.settings(), device_budget, host_budget)
    options = options.changed({"untested_vllm": untested_vllm})
    options = with_learning(options, opened.settings(), learn, learn_budget)
    value = transfer_config(with_source(options, follow, follow_interval), beside)
    if not args:
        if follow or options.learn:
            warn("To follow or learn, run `prefixstore attach` beside the server, or add --args.")
        print(json.dumps(value))
    else:
        if uses_rust():
            warn("The Rust front end takes no middleware, so run `prefixstore attach` beside it.")
        print((json.dumps if as_json else shlex.join)(launch_arguments(value)))
