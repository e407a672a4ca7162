"""Files of users' texts, for `bench`."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefixstore.common.display import count
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.prompts.logs import NotJson, logged_request, records
from prefixstore.prompts.passages import is_text_part, passages
from prefixstore.prompts.requests import each_input
from prefixstore.prompts.routes import is_request
from prefixstore.prompts.text import label, read_lines

MAX_QUERIES = 1_000_000
TEXT_COLUMNS = ("text", "query", "input", "prompt", "question", "message", "utterance", "content")
_DELIMITERS = "\t;|,"
_TITLE_ROWS, _SAMPLED_LINES = 10, 100


def read_queries(path: str, column: str | None = None, progress: Progress = SILENT) -> list[str]:
    """Users' texts from lines of text, CSV or JSON, as the file's suffix says."""
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        is_number = column is not None and column.strip().isdecimal()
        found = (
            _nth_column(path, int(column or 0), progress)
            if is_number
            else _csv_queries(path, column)
        )
    elif suffix in (".jsonl", ".ndjson", ".json"):
        found = _json_queries(path, column, progress)
    else:
        found = read_lines(path)
    texts = (text.strip().replace("\r\n", "\n").replace("\r", "\n") for text in found)
    queries = list(itertools.islice(filter(None, texts), MAX_QUERIES + 1))
    if not queries:
        raise PrefixStoreError(f"{label(path)} holds no requests. Put one on each line.")
    if len(queries) > MAX_QUERIES:
        raise PrefixStoreError(f"{label(path)} has over {MAX_QUERIES:,} requests. Give a sample.")
    return queries


def _nth_column(path: str, number: int, progress: Progress) -> Iterator[str]:
    """The first is 1. The top row is left out if it is a header with a usual name there."""
    lines = read_lines(path)
    top = list(itertools.islice(lines, _SAMPLED_LINES))
    unquoted = [
        each for each in re.sub(r'"[^"]*("|\Z)', "", "".join(top)).splitlines() if each.strip()
    ]
    # Texts hold commas, so a comma is the delimiter only if no other is in every row.
    delimiter = next((d for d in _DELIMITERS if all(d in line for line in unquoted)), ",")
    reader = csv.reader(
        itertools.chain(top, lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = (row for row in reader if "".join(row).strip())
    try:
        first = next(rows, [])
        if not 1 <= number <= len(first):
            raise csv.Error(f"it has {count(len(first), 'column')}, and the first is number 1")
        is_header = first[number - 1].strip().lower() in TEXT_COLUMNS
        if not is_header:
            progress.note(
                f"The first query is {first[number - 1][:60]!r}. If that is the column's name, "
                "give it as --column."
            )
        for row in rows if is_header else itertools.chain([first], rows):
            if len(row) != len(first):
                raise csv.Error("it has another number of cells than the first. Quote each text")
            yield row[number - 1]
    except csv.Error as error:
        raise PrefixStoreError(
            f"Cannot read column {number} in line {reader.line_num} of {label(path)}: {error}."
        ) from None


def _csv_queries(path: str, column: str | None) -> Iterator[str]:
    wanted = (column.strip().lower(),) if column else TEXT_COLUMNS
    names = "|".join(map(re.escape, wanted))
    heading = re.compile(
        rf'(?:^|([{_DELIMITERS}])) *"? *(?:{names}) *"? *([{_DELIMITERS}]|\s*$)', re.I
    )
    lines = read_lines(path)
    for line in itertools.islice((each for each in lines if each.strip()), _TITLE_ROWS):
        if found := heading.search(line):
            break
    else:
        raise PrefixStoreError(
            f"{label(path)} has no header with a column called {' or '.join(wanted)}. Name the "
            "column with --column, or give its number, the first being 1."
        )
    # Other columns' names may hold punctuation, so the delimiter is the one beside this name.
    delimiter = found[1] or found[2].strip(" \r\n") or ","
    rows = csv.reader(itertools.chain([line], lines), delimiter=delimiter, skipinitialspace=True)
    try:
        header = [cell.strip().lower() for cell in next(rows)]
        if (at := next((header.index(name) for name in wanted if name in header), None)) is None:
            raise csv.Error("the header mixes delimiters")
        if column is None and any(cell.isdecimal() for cell in header):
            raise csv.Error("the row that names the column has a number, so it may be no header")
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("it has more cells than the header")
            if at < len(row) and [cell.strip().lower() for cell in row] != header:
                yield row[at]
    except csv.Error as error:
        raise PrefixStoreError(
            f"Row {rows.line_num - 1} below the header of {label(path)} is not valid CSV: {error}. "
            "Put quotes around each text, or give the column's number with --column."
        ) from None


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
        fields = record["body"] if isinstance(record.get("body"), dict) else record
        text = next(
            (fields[n] for n in ([column] if column else TEXT_COLUMNS) if n in fields), None
        )
        is_more = fields.keys() & {"messages", "documents", "type"} or not isinstance(text, str)
        if column is None and is_more and is_request(fields) and not _is_parts(text):
            return [_last_text(each) for each in each_input(logged_request(record, where))]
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
