"""CSV and TSV, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from rwkv_jax.data import formats
from rwkv_jax.data.fields import Fields, listed, matches
from rwkv_jax.data.formats import Records, too_large
from rwkv_jax.data.formats.stream import HEAD_BYTES, open_text
from rwkv_jax.data.sources import Source
from rwkv_jax.errors import DataError

HEADER_ROWS = 20
_TITLE_ROWS = 3
_NO_DELIMITER = "\ud800"  # Decoding never yields it.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:[\r\n]|$)', re.IGNORECASE)


class _Entry(NamedTuple):
    raw: str
    lines: int
    cells: list[str] | None  # None if its quotes are broken
    error: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    end: int  # lines up to and including it


def read(source: Source, fields: Fields) -> Records:
    csv.field_size_limit(
        max(csv.field_size_limit(), 4 * formats.ROW_LIMIT)
    )  # The module has only this global setting.
    with open_text(source) as stream:
        if not stream.head.strip(",; \t\r\n") and len(stream.head) < HEAD_BYTES - 3:
            return
        header = _find_header(stream.head, fields.text, source)
        fields.require(header.names, source.name, source.partitions)
        width = len(header.names)
        # In a file that is laid out as `id, text`, spaces before a cell are no part of it.
        spaced = width > 1 and all(name.startswith(" ") for name in header.names[1:])
        names = _distinct([name.lstrip(" ") for name in header.names] if spaced else header.names)
        text = stream.lines()
        for line in islice(text, header.end):
            stream.consume(line)
        # In a single column, commas and semicolons are text: a spreadsheet quotes only its own kind.
        delimiter = header.delimiter if width > 1 else _NO_DELIMITER
        tabbed = header.delimiter == "\t"
        sample = islice(_split(stream.head), header.end, None)
        quoted = not (tabbed and _has_bare_quotes(sample, delimiter, spaced))
        number = header.end + 1
        entries = _entries(text, delimiter, quoted, spaced)
        for raw, lines, cells, doubt in _unmerged(entries, width) if delimiter == "\t" else entries:
            error = stream.consume(raw) or doubt
            first, number = number, number + lines
            if cells is None and tabbed:
                cells = _unquoted(raw, delimiter, spaced)
            if cells is None:
                error = "a quote is not closed, or text follows its close; double any quote inside a cell"
                cells = _before_quote(raw, delimiter, spaced)
            elif raw.isspace() or (width > 1 and not "".join(cells).strip()):
                continue
            elif len(cells) != width and error != too_large():
                error = f"found {len(cells)} cells, expected {width}"
                error += f" (a quoted cell runs to line {number - 1})" if lines > 1 else ""
            yield dict(zip(names, cells, strict=False)), error, first, stream.done


def _distinct(names: list[str]) -> list[str]:
    """A name that is repeated gets its column's number, so that no cell is lost."""
    first = {name: place for place, name in reversed(list(enumerate(names)))}
    return [name if first[name] == place else f"{name}_{place + 1}" for place, name in enumerate(names)]


def _split(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def _unquoted(line: str, delimiter: str, spaced: bool) -> list[str]:
    cells = line.rstrip("\r\n").split(delimiter)
    return [cell.lstrip(" ") for cell in cells] if spaced else cells


def _before_quote(line: str, delimiter: str, spaced: bool) -> list[str]:
    """The cells of a broken line that can still be trusted."""
    return _unquoted(line.partition('"')[0], delimiter, spaced)[:-1]


def _parse(text: str, delimiter: str, spaced: bool) -> tuple[list[str] | None, bool]:
    """The cells, or None if the quotes are broken; and whether it ends inside a quoted cell."""
    reader = csv.reader((text, '"'), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        cells = next(reader)
    except csv.Error:
        return None, False
    return (cells, False) if reader.line_num == 1 else (None, True)


def _entries(
    lines: Iterator[str], delimiter: str, quoted: bool = True, spaced: bool = False
) -> Iterator[_Entry]:
    """Group lines into rows. A broken quote spoils its own line, and those it swallowed are read again."""
    again: Iterator[str] = iter(())
    while line := next(again, "") or next(lines, ""):
        if not quoted or '"' not in line:
            yield _Entry(line, 1, _unquoted(line, delimiter, spaced))
            continue
        cells, is_open = _parse(line, delimiter, spaced)
        rest, count = "", 1
        while is_open and len(rest) <= formats.ROW_LIMIT and (more := next(again, "") or next(lines, "")):
            rest += more
            count += 1
            if '"' in more:
                is_open = _parse('"' + more, delimiter, spaced)[1]
        if rest and not is_open:
            cells = _parse(line + rest, delimiter, spaced)[0]
        if rest and cells is None:
            again, rest, count = chain(_split(rest), again), "", 1
        yield _Entry(line + rest, count, cells)


def _unmerged(entries: Iterator[_Entry], width: int) -> Iterator[_Entry]:
    """Two stray quotes in a TSV look like one cell that holds the rows between them. Keep those rows."""
    for entry in entries:
        if entry.lines == 1 or any(
            line.count("\t") != width - 1 for line in _split(entry.raw) if line.strip()
        ):
            yield entry
            continue
        doubt = (
            "a quote opens a cell of several lines, but each looks like a whole row, and is read as one; "
            "quote this cell and double its quotes, or use CSV if it does span lines"
        )
        for index, line in enumerate(_split(entry.raw)):
            yield _Entry(line, 1, None, None if index else doubt)


def _has_bare_quotes(sample: Iterator[str], delimiter: str, spaced: bool) -> bool:
    """Whether a TSV's quotes are plain text. A writer that quotes cells doubles every quote in them."""
    closer = '"'  # for a cell that the sample's end cuts short
    doubled = bare = 0
    for raw, _, cells, _ in _entries(chain(sample, [closer]), delimiter, spaced=spaced):
        bare += cells is None and raw != closer
        for cell in cells or ():
            if '"' in cell:
                is_doubled = '"' + cell.replace('"', '""') + '"' in raw
                doubled, bare = doubled + is_doubled, bare + (not is_doubled)
    return bare > doubled


def _find_header(head: str, text_field: str, source: Source) -> _Header:
    """The row that names the text field, which also settles the delimiter: prose misleads `csv.Sniffer`."""
    declared = _DECLARED.match(head)
    delimiters = declared[1] if declared else "\t,;|" if source.format == "tsv" else ",;\t|"
    ranked, doubted = [], 0
    for delimiter in delimiters:
        entries = list(islice(_entries(_split(head), delimiter), HEADER_ROWS + 1))
        if declared:
            entries[0] = entries[0]._replace(cells=[])
        for index, entry in enumerate(entries[:HEADER_ROWS]):
            above, below = entries[:index], [other for other in entries[index + 1 :] if other.filled]
            if not entry.cells or not entry.filled:
                continue
            names_text = bool(matches(text_field, entry.cells))
            if not _is_title(above, entry, entries[index + 1 :]):
                doubted = doubted or names_text * (1 + sum(other.lines for other in above))
                continue
            fits = all(len(other.cells or ()) == len(entry.cells) for other in below[:1])
            is_table = fits and entry.filled > 1
            header = _Header(entry.cells, delimiter, sum(other.lines for other in above) + entry.lines)
            ranked.append(((names_text, is_table, -header.end, entry.filled), header))
    if not ranked:
        raise DataError(
            f"{source.name} has no header in its first {HEADER_ROWS} rows. Add one that names the columns."
        )
    (names_text, *_), header = max(ranked, key=lambda pair: pair[0])
    if not names_text and doubted:
        raise DataError(
            f"{source.name} has no field {text_field!r}. Name one of the fields found: "
            f"{listed(header.names)}. If line {doubted} is the header, put an empty row above it: "
            "the rows there are too wide to be taken for a title."
        )
    return header


def _is_title(above: list[_Entry], header: _Entry, below: list[_Entry]) -> bool:
    """Whether the rows above can be passed over, being narrower or set apart. If not, they are data."""
    narrower = all(
        entry.filled < header.filled or (len(above) <= _TITLE_ROWS and _is_phrase(entry, header))
        for entry in above
    )
    return narrower or (not above[-1].filled and all(entry.filled for entry in below[:1]))


def _is_phrase(entry: _Entry, header: _Entry) -> bool:
    """Nothing is narrower than one column. There, a title has several words, unlike a list of words."""
    is_single = len(header.cells or ()) == entry.filled == 1
    return is_single and len(entry.raw.split()) > 1 and len(header.raw.split()) == 1
