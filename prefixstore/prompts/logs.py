"""Files of requests: JSON Lines or arrays, as clients, proxies and tracers save them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import ijson

from prefixstore.common.display import count
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import Progress
from prefixstore.prompts.requests import has_request_fields, read_request, unwrapped
from prefixstore.prompts.routes import (
    Body,
    objects_in,
)
from prefixstore.prompts.text import (
    MAX_FILE_BYTES,
    check_nesting,
    label,
    lines_of,
    opened,
    parse_json,
    too_long,
)

_START_CHARACTERS = 4096
# A file whose first records hold no request at all is not a log.
_MOST_SKIPPED_AT_START = 10_000
_ARRAY = re.compile(r'\s*\[\s*(?:[{"\]]|\[\s*[{"\d])')
_INDENTED_OBJECT = re.compile(r"\s*\{\s*[\r\n]")


class Record(NamedTuple):
    where: str
    value: Any
    """Or the error that reading it gave."""


def records(path: str) -> Iterator[Record]:
    """Each line of JSON Lines, or item of a JSON array, streamed."""
    with opened(path) as stream:
        start = stream.read(_START_CHARACTERS)
        if (is_array := _ARRAY.match(start)) or _INDENTED_OBJECT.match(start):
            yield from _items(_Bytes(start, stream, path), "item" if is_array else "", path)
            return
        for number, line in enumerate(lines_of(stream, path, start), 1):
            # U+001E opens a record of a JSON text sequence. Joined files keep byte-order marks.
            if line := line.strip().strip("\ufeff\x1e").removesuffix(","):
                where = f"Line {number} of {label(path)}"
                try:
                    yield Record(where, parse_json(line, where))
                except PrefixStoreError as error:
                    yield Record(where, error if line[0] in '{["' else NotJson(str(error)))


class NotJson(PrefixStoreError):
    """A line that was never meant as JSON, such as a title."""


class Log:
    """A file's requests, to be read once. Records that are no requests are skipped, and counted."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.requests = self.skipped = 0
        self._first_problem = ""

    def __iter__(self) -> Iterator[Body]:
        for each in logged_requests(self._path):
            if not isinstance(each, PrefixStoreError):
                self.requests += 1
                yield each
                continue
            self.skipped += 1
            self._first_problem = self._first_problem or str(each)
            if not self.requests and self.skipped >= _MOST_SKIPPED_AT_START:
                break
        if not self.requests:
            raise PrefixStoreError(
                f"{label(self._path)} holds no requests in a format that is read. Those are "
                "request bodies, batches for OpenAI or Anthropic, and the records of LiteLLM and "
                f"Langfuse, as JSON Lines or a JSON array. {self._first_problem}"
            )

    def warn_of_skipped(self, progress: Progress) -> None:
        if self.skipped:
            progress.warn(
                f"Skipped {count(self.skipped, 'line')}. The first: {self._first_problem}"
            )


def logged_requests(path: str) -> Iterator[Body | PrefixStoreError]:
    """Each request, or why a record is none."""
    for where, value in records(path):
        is_page = isinstance(value, dict) and not has_request_fields(value)
        many = (value.get("data") or value.get("requests") if is_page else None) or value
        for each in many if isinstance(many, list) and "role" not in _first(many) else [value]:
            try:
                if isinstance(each, PrefixStoreError):
                    raise each
                yield logged_request(each, where)
            except PrefixStoreError as error:
                yield error


def logged_request(value: Any, where: str) -> Body:
    return read_request(_from_envelope(value, where) if isinstance(value, dict) else value, where)


def _from_envelope(record: Body, where: str) -> Any:
    if sent := _decoded(record.get("proxy_server_request"), where):  # LiteLLM's spend logs
        return sent
    if "call_type" in record and "messages" in record:
        return _from_litellm(record, where)
    if "input" in record and ("output" in record or record.keys() & {"traceId", "trace_id"}):
        return _from_langfuse(record, where)
    if "input" in record and str(record.get("type")).isupper():
        return _from_langfuse(record, where)
    if isinstance(record.get("request"), dict):
        url, body = unwrapped(record["request"])
        return {"url": url or record.get("url") or record.get("path"), "body": body}
    return record


def _from_litellm(record: Body, where: str) -> Body:
    call, sent = str(record["call_type"]), record["messages"]
    options = _options(record.get("model_parameters"), where) | {"model": record.get("model")}
    if "responses" in call:
        return options | {"input": sent}
    turns = objects_in(sent := sent if "text_completion" in call else _decoded(sent, where) or sent)
    for kind, name in (("text_completion", "prompt"), ("embedding", "input"), ("rerank", "query")):
        if kind in call:  # LiteLLM logs these as one user message
            return options | {name: turns[0].get("content") if turns else sent}
    return options | {"messages": [{"role": "user", "content": sent}] if not turns else sent}


def _from_langfuse(record: Body, where: str) -> Any:
    kind, sent = record.get("type", "GENERATION"), _decoded(record["input"], where)
    if kind not in ("GENERATION", "EMBEDDING"):
        raise PrefixStoreError(f"{where} is a trace's {str(kind)[:20]!r}, not a call to a model.")
    given = record.get("modelParameters", record.get("model_parameters"))
    options = _options(given, where) | {"model": record.get("model")}
    if isinstance(sent, dict):
        return options | sent
    if turns := objects_in(sent):
        # The LangChain integration logs each tool's definition as a message.
        tools = [
            t["content"] for t in turns if t.get("role") == "tool" and _is_tool(t.get("content"))
        ]
        messages = [turn for turn in turns if turn.get("content") not in tools]
        return options | {"messages": messages} | ({"tools": tools} if tools else {})
    return options | {"input" if kind == "EMBEDDING" else "prompt": sent or record["input"]}


def _is_tool(content: Any) -> bool:
    return isinstance(content, dict) and "function" in content


def _options(value: Any, where: str) -> Body:
    options = _decoded(value, where)
    options = (
        {k: _decoded(v, where) or v for k, v in options.items()}
        if isinstance(options, dict)
        else {}
    )
    extra = options.pop("extra_body", None)
    return options | (extra if isinstance(extra, dict) else {})


def _decoded(value: Any, where: str) -> Any:
    """Exports keep a list or an object as a string of JSON. Any other string gives None."""
    if not isinstance(value, str):
        return value
    return parse_json(value, where) if re.match(r'\s*(\[\s*[{"]|\{\s*["}])', value) else None


def _first(items: list[Any]) -> Body:
    return next(iter(objects_in(items)), {})


class _Bytes:
    """Text as the UTF-8 that ijson reads, with a limit on one item's length."""

    def __init__(self, start: str, stream: TextIO, path: str) -> None:
        self._start, self._stream, self._path = start, stream, path
        self.in_item = 0

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        text, self._start = self._start or self._stream.read(size // 4), ""
        self.in_item += len(text)
        if self.in_item > MAX_FILE_BYTES:
            raise too_long(self._path)
        return text.encode()


def _items(source: _Bytes, prefix: str, path: str) -> Iterator[Record]:
    number = 0
    try:
        items = ijson.items(source, prefix, use_float=True, multiple_values=True)
        for number, item in enumerate(items, 1):
            source.in_item = 0
            yield Record(where := f"Item {number} of {label(path)}", check_nesting(item, where))
    except (ijson.JSONError, ValueError, SystemError) as error:
        if isinstance(error, UnicodeError):
            raise
        cause = " ".join(str(error).splitlines()[:1])[:100].rstrip(".")
        message = f"{label(path)} is not valid JSON after item {number}, so the rest is unread"
        yield Record(label(path), PrefixStoreError(f"{message}: {cause}. Correct it there."))
