"""Request bodies, logs of them, and files of queries."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.prompt import Body, is_text_part
from prefixstore.prompts.text import label, parse_json, read_lines

MAX_QUERIES = 1_000_000
TEXT_COLUMNS = ("text", "query", "input", "prompt", "question", "message", "utterance", "content")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10


def unwrap(record: Any, where: str) -> Body:
    """A chat or completion body, from a plain request or a line of OpenAI's batch format."""
    if isinstance(record, dict) and isinstance(record.get("body"), dict):
        record = record["body"]
    if (
        isinstance(record, dict)
        and "input" in record
        and not record.keys() & {"messages", "prompt"}
    ):
        record = record | {"prompt": record["input"]}  # /classify and /v1/embeddings
    keys = {"messages", "prompt", "prompt_token_ids", "prompt_embeds"}
    if not isinstance(record, dict) or not record.keys() & keys:
        raise PrefixStoreError(
            f'{where} is not a request. Give a JSON object with "messages" or "prompt".'
        )
    batch = record.get("prompt")
    if isinstance(batch, list) and batch and isinstance(batch[0], str | list):
        return record | {"prompt": batch[0]}
    return record


def text_before_media(body: Body, stand_in: str) -> tuple[Body, bool]:
    """The request up to its first image, audio or video, which `stand_in` replaces, and whether
    there was any."""
    messages = body.get("messages")
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list) and not all(map(is_text_part, content)):
            parts = [
                *itertools.takewhile(is_text_part, content),
                {"type": "text", "text": stand_in},
            ]
            kept = [*body["messages"][:number], message | {"content": parts}]
            return body | {"messages": kept}, True
    return body, False


def json_lines(path: str) -> Iterator[tuple[str, Any]]:
    """Each non-blank line's place, and its value or the error that it gave."""
    for number, line in enumerate(read_lines(path), 1):
        # U+001E opens a record of a JSON text sequence. Joined files keep their byte-order marks.
        if line := line.strip().strip("\ufeff\x1e").removesuffix(","):
            where = f"Line {number} of {label(path)}"
            try:
                yield where, parse_json(line, where)
            except PrefixStoreError as error:
                yield where, error


def read_queries(path: str, column: str | None = None) -> list[str]:
    """Users' texts from lines of text, CSV or JSON Lines, as the file's suffix says."""
    suffix = Path(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        found = _csv_queries(path, column)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        found = _json_queries(path, column)
    else:
        found = read_lines(path)
    texts = (text.strip().replace("\r\n", "\n").replace("\r", "\n") for text in found)
    queries = list(itertools.islice(filter(None, texts), MAX_QUERIES + 1))
    if not queries:
        raise PrefixStoreError(f"{label(path)} holds no requests. Put one on each line.")
    if len(queries) > MAX_QUERIES:
        raise PrefixStoreError(f"{label(path)} has over {MAX_QUERIES:,} requests. Give a sample.")
    return queries


def _csv_queries(path: str, column: str | None) -> Iterator[str]:
    wanted = (column.strip().lower(),) if column else TEXT_COLUMNS
    lines = read_lines(path)
    for line in itertools.islice((each for each in lines if each.strip()), _TITLE_ROWS):
        headers = {d: _cells(line, d) for d in _DELIMITERS}
        delimiter = max(
            headers, key=lambda d: (any(w in headers[d] for w in wanted), len(headers[d]))
        )
        header = headers[delimiter]
        if (name := next((w for w in wanted if w in header), None)) is not None:
            break
    else:
        raise PrefixStoreError(
            f"{label(path)} has no header with a column called {' or '.join(wanted)}. Name the "
            "column with --column."
        )
    at = header.index(name)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("it has more cells than the header")
            if at < len(row) and [cell.strip().lower() for cell in row] != header:
                yield row[at]
    except csv.Error as error:
        raise PrefixStoreError(
            f"Row {rows.line_num} below the header of {label(path)} is not valid CSV: {error}. Put "
            "quotes around each text."
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        (row,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return []
    return [cell.strip().lower() for cell in row]


def _json_queries(path: str, column: str | None) -> Iterator[str]:
    for number, (where, record) in enumerate(json_lines(path)):
        if isinstance(record, PrefixStoreError):
            if number == 0:  # a title
                continue
            raise record
        yield _query_in(record, column, where)


def _query_in(record: Any, column: str | None, where: str) -> str:
    if isinstance(record, dict) and isinstance(record.get("body"), dict):
        record = record["body"]
    if isinstance(record, dict):
        messages = record.get("messages")
        if column is None and isinstance(messages, list) and messages:
            return _query_in(messages[-1], "content", where)
        record = next(
            (record[n] for n in ([column] if column else TEXT_COLUMNS) if n in record), None
        )
    if isinstance(record, list) and record and all(map(is_text_part, record)):
        return "\n".join(part["text"] for part in record)
    if not isinstance(record, str):
        raise PrefixStoreError(f"{where} holds no request text. Name its field with --column.")
    return record
