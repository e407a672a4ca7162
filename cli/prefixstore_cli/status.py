"""What a running server saves, and what to change: status."""

import os
import shlex
import textwrap
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from prefixstore.common.display import count, format_size
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.options import ADMIN_VARIABLE
from prefixstore.protocol import presence
from prefixstore.protocol.channel import sockets_on
from prefixstore.store.store import Store
from prefixstore_cli.flags import ApiKey, AsJson, StoreDir, open_admin, open_store
from prefixstore_cli.output import say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.client.diagnose.savings import Savings


def status(
    store: StoreDir = None,
    minutes: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Count only the last N minutes, up to 60."),
    ] = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="A server, or its admin port. Default: the store's."),
    ] = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show what a running server saves, why requests miss, and what to change.

    Example: prefixstore status --minutes 10
    """
    found = _savings(open_store(store), url, api_key, minutes or 0)
    if as_json:
        say_json(found)
        return
    when = f" in the last {count(minutes, 'minute')}" if minutes else ""
    if found.prompt_tokens:
        engines = f" on {found.engines} engines" if found.engines > 1 else ""
        say(f"{count(found.requests, 'request')}{engines}{when}: {_outcomes(found)}.\n")
        _say_figures(found)
        _say_trend(found)
    else:
        say(f"No client has sent a request{when or ' yet'}.")
    _say_device_tier(found)
    _say_advice(found)


def _savings(store: Store, url: str | None, api_key: str | None, minutes: int) -> "Savings":
    """Of the server at `url`, or else of each engine on the store."""
    from prefixstore.client.diagnose import trend
    from prefixstore.client.diagnose.figures import ask_engines, parse_metrics
    from prefixstore.client.diagnose.savings import savings
    from prefixstore.client.frontends.connection import open_connection
    from prefixstore.client.frontends.live_engine import find_engines
    from prefixstore.server.launch.target import client_for

    if not url:
        if engines := sockets_on(store.folder):
            return trend.status(partial(ask_engines, engines), minutes)
        if presence.servers(store.folder):
            raise PrefixStoreError(
                f"The server on the store at {store.path} is still starting. Try again once it has "
                "loaded the model."
            )
        raise PrefixStoreError(
            f"No server is running on the store at {store.path}. Start one with `prefixstore "
            "serve`, or name one with --store or --url."
        )
    if not minutes and os.environ.get(ADMIN_VARIABLE):
        with suppress(PrefixStoreError):  # the key may be another server's
            if admin := open_admin(store, url, api_key):
                return admin.status(0)
    if not minutes:  # /metrics needs no key, but has no past
        page = open_connection(url, api_key).request("GET", "/metrics")
        with suppress(ValueError):
            if figures := parse_metrics(page.text):
                return savings(figures)
    if admin := open_admin(store, url, api_key):
        return admin.status(minutes)
    reached = find_engines(store.folder, client_for(store, url, api_key))
    return trend.status(partial(ask_engines, [engine.address for engine in reached]), minutes)


def _outcomes(found: "Savings") -> str:
    outcomes = [f"{found.hits:,} hit a saved prefix"]
    if found.vllm_hits:
        outcomes.append(f"vLLM already caches the start of {found.vllm_hits:,}")
    return ", and ".join(outcomes)


def _say_figures(found: "Savings") -> None:
    def share(tokens: int) -> float:
        return round(100 * tokens / found.prompt_tokens, 1)

    vllm, ours = share(found.saved_by_vllm), share(found.saved_by_prefixstore)
    rows = [
        ("sent by clients", found.prompt_tokens, "", ""),
        ("saved by vLLM", found.saved_by_vllm, f"{vllm:.1f}%", ""),
        ("saved by prefixstore", found.saved_by_prefixstore, f"{ours:.1f}%", ""),
        ("computed", found.computed, f"{abs(100 - vllm - ours):.1f}%", ""),
    ]
    if found.built:
        rows.append(("  to build registered prompts", found.built, "", ""))
    if found.avoidable is not None:
        rows.append(("  repeated from earlier requests", found.avoidable, "", ""))
    say_table(("prompt tokens", "", "", ""), rows)


def _say_trend(found: "Savings") -> None:
    if (trend := found.trend) is None:
        return
    line = (
        f"In the last {count(trend.minutes, 'minute')}, {trend.recent.computed_share:.0%} of the "
        f"prompt tokens were computed. Before that, {trend.before.computed_share:.0%} were."
    )
    if trend.has_risen:
        line = f"The saving has fallen. {line} Run `prefixstore explain` on a recent request."
    say(f"\n{textwrap.fill(line, 100)}")


def _say_device_tier(found: "Savings") -> None:
    if found.no_device_tier:
        line = f"There is no device tier (GPU memory for states), as {found.no_device_tier}."
    else:
        line = f"The device tier (GPU memory for states) is {format_size(found.device_tier_bytes)}."
    say(f"\n{textwrap.fill(line, 100)}")


def _say_advice(found: "Savings") -> None:
    for left in found.left_early:
        say(f"\n{count(left.requests, 'recent request')} left the prompt {left.prompt!r} early.")
        _say_indented(
            "They compute the rest of it. Run `prefixstore explain` on one, to see where."
        )
    for missed in found.misses:
        share = f"{missed.requests / found.requests:.0%}"
        say(f"\n{count(missed.requests, 'request')} ({share}) missed with {missed.reason}.")
        _say_indented(missed.remedy)
    for problem in found.problems:
        say(f"\n{textwrap.fill(problem, 100)}")
    for each in found.advice:
        gain = f"{each.tokens:,} tokens, {each.tokens / found.computed:.0%} of those computed"
        if each.passes:
            gain = f"one forward pass for each of {each.passes:,} requests"
        say(f"\nAdd to `prefixstore {each.command}`: {shlex.join(each.flags)}")
        _say_indented(f"{each.why} It would have saved about {gain}.")
    has_fallen = found.trend is not None and found.trend.has_risen
    concerns = (found.left_early, found.misses, found.problems, found.advice, has_fallen)
    if found.prompt_tokens and not any(concerns):
        say("\nNothing to change: no other flags would save much on this traffic.")


def _say_indented(text: str) -> None:
    say(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  "))
