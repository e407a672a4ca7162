"""The lines that end a report: the block size, the totals, their assumptions and the verdict."""

import textwrap
from collections.abc import Iterator

from prefixstore.client.suggest.blocks import Blocks
from prefixstore.client.suggest.sampling import MAX_INPUTS, Sample
from prefixstore.client.suggest.totals import Totals, Verdict

_WIDTH = 100
_SOURCES = {
    "given": "from --block-size",
    "server": "as the server has it",
    "vllm": "an estimate by the installed vLLM's own rule, for this machine's device ({device})",
    "config": "a rough estimate for a GPU, from the model's config.json alone",
}
_HOW: dict[Verdict, str] = {
    "register": "Register the prompts above.",
    "learn": "Serve with --learn.",
    "register_and_learn": "Register the prompts above, and serve with --learn.",
}


def conclusion(blocks: Blocks, totals: Totals, sample: Sample) -> str:
    savings = {
        "vLLM's own cache saves": totals.saved_by_vllm,
        "prefixstore would save besides": totals.saved_by_prefixstore,
        "  by registering": totals.saved_by_registering,
        "  by --learn, on top of that": totals.saved_by_learning,
    }
    width = len(f"{totals.prompt_tokens:,}")
    rows = [f"{k:<30}  {n:>{width},}  {totals.share(n):>6.1%}" for k, n in savings.items()]
    paragraphs = [
        textwrap.fill(_block_size(blocks), _WIDTH),
        textwrap.fill(" ".join(assumptions(sample)), _WIDTH),
        "",
        f"{'Prompt tokens':<30}  {totals.prompt_tokens:,}",
        *rows,
        "",
        textwrap.fill(_verdict(totals), _WIDTH),
    ]
    return "\n".join(paragraphs)


def _block_size(blocks: Blocks) -> str:
    source = _SOURCES[blocks.source].format(device=blocks.device)
    text = f"Block size: {blocks.size:,} tokens, {source}."
    if blocks.is_estimate:
        text += " If your server's differs, give it with --block-size."
    if not blocks.is_caching_on:
        text += " vLLM's prefix caching is off."
    elif blocks.unit:
        text += f" --prefix-match-unit is {blocks.unit}."
    return text


def assumptions(sample: Sample) -> Iterator[str]:
    yield "The totals assume one server that starts empty and never evicts."
    if sample.weight > 1:
        yield (
            f"They are scaled from 1 in {sample.weight:,.1f} of the requests, so they miss text "
            "that only a few share, such as a document. To count that, give a part of the log of "
            f"at most {MAX_INPUTS:,} requests."
        )
    if any(each.has_media for each in sample.traffic):
        yield "They count a request only up to its first image or other media."


def _verdict(totals: Totals) -> str:
    share = totals.saved_by_prefixstore / max(totals.left_by_vllm, 1)
    each = totals.saved_by_prefixstore / max(totals.inputs, 1)
    saving = f"{share:.0%} of the prompt tokens that vLLM still computes, or {each:,.0f} a request"
    if totals.verdict == "unknown":
        return (
            f"This cannot tell whether prefixstore will help. It would save {saving}, but --learn "
            "may save more of what the totals leave out, as said above."
        )
    if totals.verdict == "no_help":
        return f"prefixstore will not help this traffic. It would save {saving}."
    return (
        f"prefixstore would save {saving}. {_HOW[totals.verdict]} These are tokens, not time: "
        "`prefixstore bench` measures that."
    )
