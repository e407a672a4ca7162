"""Files of users' texts, for `bench`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.prompts.logs import NotJson, logged_request, records
from prefixstore.prompts.passages import is_text_part, passages
from prefixstore.prompts.requests import each_input, has_request_fields, unwrapped
from prefixstore.prompts.tables import SAMPLED_LINES, TEXT_COLUMNS, looks_like_table, read_column
from prefixstore.prompts.text import label, read_lines

MAX_QUERIES = 1_000_000
_REQUEST_SIGNS = {"messages", "documents", "label_token_ids", "type"}


def read_queries(path: str, column: str | None = None, progress: Progress = SILENT) -> list[str]:
    """Users' texts from lines of text, a table or JSON."""
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        found = _json_queries(path, column, progress)
    elif suffix in (".csv", ".tsv") or column is not None:
        found = read_column(read_lines(path), path, column, progress)
    else:
        found = _lines(path, progress)
    texts = (text.strip().replace("\r\n", "\n").replace("\r", "\n") for text in found)
    queries = list(itertools.islice(filter(None, texts), MAX_QUERIES + 1))
    if not queries:
        raise PrefixStoreError(f"{label(path)} holds no requests. Put one on each line.")
    if len(queries) > MAX_QUERIES:
        raise PrefixStoreError(f"{label(path)} has over {MAX_QUERIES:,} requests. Give a sample.")
    return queries


def _lines(path: str, progress: Progress) -> Iterator[str]:
    lines = read_lines(path)
    top = list(itertools.islice(lines, SAMPLED_LINES))
    if "".join(top).lstrip().startswith(('{"', '[{"')):
        progress.warn(
            f"{label(path)} looks like JSON, but each line is taken whole as a query. To read it "
            "as JSON, end its name with .jsonl."
        )
    elif looks_like_table(top):
        raise PrefixStoreError(
            f"{label(path)} looks like a table of several columns. Name one with --column, or "
            "give its number. If each line is one query, give them as strings in a .jsonl file."
        )
    return itertools.chain(top, lines)


def _json_queries(path: str, column: str | None, progress: Progress) -> Iterator[str]:
    for number, (where, record) in enumerate(records(path)):
        if isinstance(record, NotJson) and not number:
            progress.warn(f"{where} is not JSON, so it is taken for a title.")
        elif isinstance(record, PrefixStoreError):
            raise record
        else:
            yield from _queries_in(record, column, where)


def _queries_in(record: Any, column: str | None, where: str) -> list[str]:
    if isinstance(record, dict):
        wanted = [column] if column else TEXT_COLUMNS
        # Beside a text, "params" holds its settings, and is no batch's request.
        has_text = any(name in record for name in wanted)
        is_bare = has_text and not isinstance(record.get("body"), dict)
        fields = record if is_bare else unwrapped(record)[1]
        names = [name for name in wanted if name in fields]
        text = fields[names[0]] if names else None
        is_more = fields.keys() & _REQUEST_SIGNS or not isinstance(text, str)
        if column is None and is_more and has_request_fields(fields) and not _is_parts(text):
            return [_last_text(each) for each in each_input(logged_request(record, where))]
        if len(texts := [name for name in names if isinstance(fields[name], str)]) > 1:
            raise PrefixStoreError(
                f'{where} has both "{texts[0]}" and "{texts[1]}". Name the field with --column.'
            )
        record = text
    if _is_parts(record):
        return ["\n".join(part["text"] for part in record)]
    if not isinstance(record, str):
        raise PrefixStoreError(f"{where} holds no request text. Name its field with --column.")
    return [record]


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_text_part, value))


def _last_text(body: dict[str, Any]) -> str:
    found = passages(body)
    return "\n".join(each.text for each in found if each.path[:2] == found[-1].path[:2])
