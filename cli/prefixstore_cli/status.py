"""What a running server saves, and what to change: status."""

import shlex
import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Option

from prefixstore.display import count
from prefixstore_cli.flags import ApiKey, AsJson, StoreDir, open_store
from prefixstore_cli.output import say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.diagnose.savings import Savings


def status(
    store: StoreDir = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="A server, or its admin port. Default: the store's."),
    ] = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show what a running server has saved since it started, and which flags would save more.

    Example: prefixstore status --url http://127.0.0.1:8000
    """
    from prefixstore.diagnose.savings import savings
    from prefixstore.keeper.figures import engine_figures

    found = savings(engine_figures(open_store(store).folder, url, api_key))
    if as_json:
        say_json(found)
    elif not found.prompt_tokens:
        say("No client has sent a request yet.")
    else:
        _say_figures(found)
        _say_advice(found)


def _say_figures(found: "Savings") -> None:
    rows = [
        ("sent by clients", found.prompt_tokens),
        ("saved by vLLM", found.saved_by_vllm),
        ("saved by prefixstore", found.saved_by_prefixstore),
        ("computed", found.computed),
        ("  for builds", found.built),
    ]
    if found.avoidable is not None:
        rows.append(("  though an earlier request had them", found.avoidable))
    engines = f" on {found.engines} engines" if found.engines > 1 else ""
    say(f"{found.hits:,} of {count(found.requests, 'request')} hit{engines}.\n")
    say_table(
        ("prompt tokens", "", "", ""),
        ((what, tokens, f"{tokens / found.prompt_tokens:.1%}", "") for what, tokens in rows),
    )


def _say_advice(found: "Savings") -> None:
    from prefixstore.runtime.prefills import CANNOT_PAUSE

    if found.disabled == ["scheduler"]:
        say(f"\n{CANNOT_PAUSE}")
    elif found.disabled:
        say(f"\nPart of prefixstore is off ({', '.join(found.disabled)}). Its log says why.")
    elif not found.advice:
        say("\nNo change of flags would save much on this traffic.")
    for each in found.advice:
        gain = f"{each.tokens:,} tokens, {each.tokens / found.computed:.0%} of those computed"
        if each.passes:
            gain = f"one forward pass for each of {each.passes:,} requests"
        say(f"\nAdd to `prefixstore {each.command}`: {shlex.join(each.flags)}")
        text = f"{each.why} So far, it would have saved about {gain}."
        say(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  "))
