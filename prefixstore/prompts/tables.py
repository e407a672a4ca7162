"""One column of a CSV or TSV file. Whatever would have to be guessed is refused."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from prefixstore.common.display import count
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import Progress
from prefixstore.prompts.text import label

TEXT_COLUMNS = ("text", "query", "input", "prompt", "question", "message", "utterance", "content")
SAMPLED_LINES = 100
_DELIMITERS = "\t;|,"
_TITLE_ROWS = 10
_COLUMN_NAME = re.compile(r"|#|Unnamed: \d+|[^\W\d][\w./#%()-]*(?: [\w/#%()-]+){0,2}")
_AMOUNT = re.compile(r"[ $€£¥₹]\d{1,3}(?:,\d{3})+\b")
# Thai, Chinese and Japanese have no spaces, so from Thai on, each character counts as a word.
_WORD = re.compile(r"[\u0e00-\U0010ffff]|[^\s\u0e00-\U0010ffff]+")
_ASK_FOR_COLUMN = "Name the column with --column, or give its number, the first being 1."


def looks_like_table(lines: Sequence[str]) -> bool:
    """Whether the first is a header, or some delimiter parts each of them into as many cells."""
    rows = _unquoted(lines)
    if lines and _is_header(lines[0]):
        return True
    widths = ({_bare_delimiters(row, each) for row in rows} for each in _DELIMITERS)
    return len(rows) > 2 and any(len(each) == 1 and each != {0} for each in widths)


def read_column(
    lines: Iterator[str], path: str, column: str | None, progress: Progress
) -> Iterator[str]:
    """`column` is a name, or a number from 1. Without it, the header must leave no doubt."""
    top = list(itertools.islice(lines, SAMPLED_LINES))
    if column is not None and column.strip().isdecimal():
        rows = _rows(itertools.chain(top, lines), _delimiter(top), path)
        return _by_number(rows, int(column), path, progress)
    names = (column.strip().lower(),) if column else TEXT_COLUMNS
    titles, delimiter = _find_header(top, names, path)
    if skipped := [line.strip() for line in top[:titles] if line.strip()]:
        progress.note(f"The lines above the header are left out, from {skipped[0][:60]!r}.")
    rows = _rows(itertools.chain(top[titles:], lines), delimiter, path, titles, names)
    return _by_name(rows, names, path, progress, is_named=bool(column))


def _by_number(
    rows: Iterator[list[str]], number: int, path: str, progress: Progress
) -> Iterator[str]:
    if not (first := next(rows, [])):
        return
    if not 1 <= number <= len(first):
        raise PrefixStoreError(
            f"{label(path)} has {count(len(first), 'column')}, and no column {number}. The first "
            "is number 1."
        )
    cells = filter(str.strip, (row[number - 1] for row in itertools.chain([first], rows)))
    top = next(cells, "")
    if top.strip().lower() in TEXT_COLUMNS:
        progress.note(f"The column starts with {top!r}, which is taken for its name.")
    elif top:
        progress.note(
            f"The first query is {top[:60]!r}. If that is the column's name, give it as --column."
        )
        yield top
    yield from cells


def _by_name(
    rows: Iterator[list[str]], names: Sequence[str], path: str, progress: Progress, is_named: bool
) -> Iterator[str]:
    header = next(rows)
    lowered = [cell.strip().lower() for cell in header]
    found = [number for number, name in enumerate(lowered) if name in names]
    if len(found) != 1:
        shown = " and ".join(repr(header[number]) for number in found[:3])
        cause = f"has the columns {shown}" if found else "mixes delimiters in its header"
        raise PrefixStoreError(f"{label(path)} {cause}. {_ASK_FOR_COLUMN}")
    # Joined files repeat their header.
    rows = (row for row in rows if [cell.strip().lower() for cell in row] != lowered)
    sample, (at,) = list(itertools.islice(rows, SAMPLED_LINES)), found
    if not is_named and len(header) > 1:
        if doubt := _doubt(header, at, sample):
            raise PrefixStoreError(
                f"{label(path)} has several columns, and {doubt}. {_ASK_FOR_COLUMN}"
            )
        progress.note(f"Reading the column {header[at].strip()!r}. For another, give --column.")
    return (row[at] for row in itertools.chain(sample, rows))


def _doubt(header: list[str], at: int, sample: list[list[str]]) -> str | None:
    """Why the cell with a usual name may not head the texts. "question" is also a label."""
    if odd := [cell for cell in header if not _COLUMN_NAME.fullmatch(cell.strip())]:
        return f"its first row may be no header, as it has {odd[0][:60]!r}"
    words = [len(_WORD.findall(" ".join(set(cells)))) for cells in zip(*sample, strict=True)]
    if any(words[at] <= each for number, each in enumerate(words) if number != at):
        return f"{header[at].strip()!r} is not the one with the most words"
    return None


def _is_header(line: str) -> bool:
    cells = [cell.strip().strip('"').lower() for cell in re.split(f"[{_DELIMITERS}]", line)]
    are_names = all(map(_COLUMN_NAME.fullmatch, cells))
    return len(cells) > 1 and are_names and any(cell in TEXT_COLUMNS for cell in cells)


def _find_header(top: Sequence[str], names: Sequence[str], path: str) -> tuple[int, str]:
    """How many lines come before it, and the delimiter."""
    wanted = "|".join(map(re.escape, names))
    heading = re.compile(
        rf'(?:^|([{_DELIMITERS}])) *"? *(?:{wanted}) *"? *([{_DELIMITERS}]|\s*$)', re.I
    )
    filled = [number for number, line in enumerate(top) if line.strip()]
    for number in filled[:_TITLE_ROWS]:
        if found := heading.search(top[number]):
            # Other columns' names may hold punctuation, so the delimiter is the one by this name.
            delimiter = found[1] or found[2].strip(" \r\n") or ","
            width = _filled_cells(top[number], delimiter)
            above = (_filled_cells(line, delimiter) for line in top[:number])
            if width == 1 or all(cells < width for cells in above):  # or else they are rows too
                return number, delimiter
            break
    raise PrefixStoreError(
        f"{label(path)} has no header with a column called {' or '.join(names)}. {_ASK_FOR_COLUMN}"
    )


def _delimiter(top: Sequence[str]) -> str:
    """One that is in every row. Texts hold punctuation too, but with a space after it."""
    rows = _unquoted(top)
    bare = (d for d in _DELIMITERS if all(_bare_delimiters(row, d) for row in rows))
    spaced = (d for d in _DELIMITERS if all(d in row for row in rows))
    return next(itertools.chain(bare, spaced), "\t" if any("\t" in row for row in rows) else ",")


def _rows(
    lines: Iterable[str], delimiter: str, path: str, titles: int = 0, names: Sequence[str] = ()
) -> Iterator[list[str]]:
    """Those that are not empty, each as wide as the first.

    A row may end early, once it is past the column that has one of `names`.
    """
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    def refusal(cause: str) -> PrefixStoreError:
        return PrefixStoreError(
            f"Cannot read line {titles + reader.line_num - len(record) + 1} of {label(path)}: "
            f"{cause}. Put quotes around each text, and write any quote in it twice."
        )

    reader = csv.reader(recorded(), delimiter=delimiter, skipinitialspace=True, strict=True)
    width = needed = 0
    try:
        for row in reader:
            if "".join(row).strip():
                if not width:
                    named = (n for n, cell in enumerate(row, 1) if cell.strip().lower() in names)
                    width, needed = len(row), max(named, default=len(row))
                if _are_rows(record, delimiter, width):
                    raise refusal("a quote opens there, and takes in the rows below")
                if len(row) < needed or "".join(row[width:]).strip():
                    raise refusal(f"it has {count(len(row), 'cell')}, and the first row {width}")
                yield row[:width] + [""] * (width - len(row))
            record.clear()
    except csv.Error as error:
        raise refusal(f"it has a broken quote, or a cell that is too long ({error})") from None


def _are_rows(record: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one record would each be a whole row, were its quotes only text."""
    lines = [line for line in record if line.strip()]
    if len(lines) < 2 or width < 2:
        return False
    # Where a space follows the table's own delimiters, it does not mark a sentence's.
    is_spaced = f"{delimiter} " in "".join(_unquoted(record))
    counted = str.count if is_spaced else _bare_delimiters
    return all(counted(line, delimiter) == width - 1 for line in lines)


def _unquoted(lines: Sequence[str]) -> list[str]:
    text = re.sub(r'(?<![^\n\r\t;|, ])"(?:[^"]|"")*+(?:"|\Z)', '""', "".join(lines))
    return [line for line in text.splitlines() if line.strip()]


def _bare_delimiters(line: str, delimiter: str) -> int:
    """Without the commas and semicolons that may be a sentence's own, or an amount's."""
    after = "" if delimiter == "\t" else r"(?!\s)"
    return len(re.findall(re.escape(delimiter) + after, _AMOUNT.sub("0", line)))


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in "".join(_unquoted([line])).split(delimiter))
