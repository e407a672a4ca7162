"""The quick commands: list, show, remove and config."""

import json
import os
import shlex
from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any

from typer import Argument, Option

from prefixstore.client import learned_prefixes
from prefixstore.common.arguments import json_object
from prefixstore.common.display import count, format_size
from prefixstore.common.errors import UsageError
from prefixstore.common.model_files import load_tokenizer
from prefixstore.protocol.channel import engines_on, sockets_on
from prefixstore.server.launch.vllm_flags import launch_arguments, rust_setting, transfer_config
from prefixstore.store import summary
from prefixstore.store.store import Store
from prefixstore_cli.flags import (
    ApiKey,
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


def list_prompts(
    store: StoreDir = None, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """List the registered prompts.

    Example: prefixstore list --json
    """
    admin = open_admin(opened := open_store(store), url, api_key)
    prompts = admin.prompts() if admin else summary.summarise(opened)
    if as_json:
        say_json([*map(prompt_json, prompts)])
    elif prompts:
        say_prompts((info, "" if info.tokens else "no state") for info in prompts)
    else:
        place = "that server" if admin else opened.path
        warn(f"No prompts in {place}. Add one with `prefixstore register FILE`.")


def show(
    name: Annotated[str, Argument(metavar="NAME", help="A prompt's name, or a learned id.")],
    store: StoreDir = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show a prompt's text, and the states that are saved for it.

    Example: prefixstore show intent
    """
    admin = open_admin(opened := open_store(store), url, api_key)
    shown = admin.show(name) if admin else _show_here(opened, name)
    if as_json:
        text = {} if shown.text is None else {"text": shown.text}
        details = {"source": shown.source, "states": shown.states}
        say_json(prompt_json(shown.prompt) | details | text)
        return
    status = "" if shown.prompt.tokens else "no state"
    say_prompts([(shown.prompt, "learned" if shown.learned else status)])
    say_stops(shown.prompt)
    say()
    for on in shown.states:
        engine = ", ".join(on.engine.get(field, "?") for field in ("vllm", "dtype", "device"))
        size = f"{count(on.tokens, 'token')}, {format_size(on.bytes)}, {count(on.ranks, 'rank')}"
        say(f"Built for engine {on.fingerprint[:12]} (vLLM {engine}): {size}")
    source: dict[str, Any] = shown.source if shown.text is None else {"text": shown.text}
    for field, value in source.items():
        for part in value if field == "messages" else [{"role": field, "content": value}]:
            content = part.get("content")
            shown_text = (
                content
                if isinstance(content, str)
                else json.dumps(content or part, ensure_ascii=False)
            )
            say(f"\n[{part['role']}]\n" + shown_text.replace("\r\n", "\n").rstrip("\n"))


def _show_here(store: Store, name: str) -> summary.Shown:
    # The tokenizer is slow to load, and most prompts need none.
    loaded = cache(partial(decoder, store))
    return learned_prefixes.show(store, sockets_on(store.folder), name, lambda ids: loaded()(ids))


def decoder(store: Store) -> Callable[[list[int]], str]:
    """Token ids are read with the tokenizer of a running server's model, or of the store's."""
    model = next((each.model for each in engines_on(store.folder).values()), store.settings().model)
    try:
        return partial(load_tokenizer(model).decode, skip_special_tokens=False)
    except Exception:
        warn(f"No text is shown, as no tokenizer.json was found for the model {model!r}.")
        return lambda tokens: ""


def remove(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Prompt names, or learned ids.")],
    store: StoreDir = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Remove prompts and their states, or learned prefixes. Running servers stop using them.

    Example: prefixstore remove intent
    """
    opened = open_store(store)
    if admin := open_admin(opened, url, api_key):
        admin.remove(names)
    else:
        learned_prefixes.remove(opened, sockets_on(opened.folder), names)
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
    quoted: Annotated[
        bool,
        Option("--quoted", help="With --args --json: quote each word, for a launcher's `eval`."),
    ] = False,
    device_budget: DeviceBudget = None,
    host_budget: HostBudget = None,
    learn: Learn = None,
    learn_budget: LearnBudget = None,
    follow: Follow = None,
    follow_interval: FollowInterval = None,
    untested_vllm: UntestedVllm = "prove",
    as_json: AsJson = False,
) -> None:
    """Print --kv-transfer-config for a plain `vllm serve`, or all its arguments.

    Example: vllm serve MODEL $(prefixstore config --args --follow s3://my-bucket/prompts)
    """
    opened = open_store(store)
    options = connector_options(opened, opened.settings(), device_budget, host_budget)
    options = options.changed({"untested_vllm": untested_vllm})
    options = with_learning(options, opened.settings(), learn, learn_budget)
    if quoted and not (args and as_json):
        raise UsageError("--quoted is for the list that --args --json prints. Add those.")
    other = None if beside is None else json_object(beside)
    value = transfer_config(with_source(options, follow, follow_interval), other)
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") and not other:
        warn(
            "vLLM refuses any connector with this PYTORCH_CUDA_ALLOC_CONF. Rename the variable to "
            "PYTORCH_ALLOC_CONF, which torch reads too."
        )
    if not args:
        if follow:
            warn("To follow, run `prefixstore attach` beside the server, or add --args.")
        print(json.dumps(value))
    else:
        if rust_setting() == "on":
            warn("The Rust front end takes no middleware, so run `prefixstore attach` beside it.")
        elif rust_setting() == "auto":
            warn("With the middleware among these arguments, vLLM chooses its Python front end.")
        words = launch_arguments(value)
        if not as_json:
            print(shlex.join(words))
        else:
            print(json.dumps([*map(shlex.quote, words)] if quoted else words))
