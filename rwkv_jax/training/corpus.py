"""Training data as token ids on disk, which are mapped and never held."""

import contextlib
import dataclasses
import functools
import warnings
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from rwkv_jax.data.binidx import binidx_files, read_binidx
from rwkv_jax.data.durable import replacing
from rwkv_jax.data.fields import TOOLS
from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.rows import Fields, Row, check_fields, is_chat
from rwkv_jax.data.sources import Source, digest
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import DataError, TokenizerError, UsageError
from rwkv_jax.jobs import inputs
from rwkv_jax.model.config import Config, special_ids
from rwkv_jax.model.ids import check_ids
from rwkv_jax.model.texts import NO_IDS, Ids, as_ids
from rwkv_jax.tasks.transcripts import ChatEncoder
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.chat import Template, choose_template, likely_template
from rwkv_jax.training.settings import DataTable

_IDS_CHECKED_AT_ONCE = 2**24
# A mask's bits. The second is read from a document's last id.
_LEARNT, _END_LEARNT = 1, 2


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A document is `lengths` ids of `arrays[part]`, from `firsts`. Its first `prompts` are not learnt.

    If any is a conversation, `masks` has a flag for each id of the last array, and says which are learnt.
    """

    arrays: list[np.ndarray]
    parts: Int[np.ndarray, " N"]
    firsts: Int[np.ndarray, " N"]
    lengths: Int[np.ndarray, " N"]
    prompts: Int[np.ndarray, " N"]
    start_id: int
    end_id: int
    masks: np.ndarray | None = None

    def counted(self, document: int, low: int, high: int) -> Bool[np.ndarray, " T"]:
        """Whether each of these of the document's ids is learnt. The end token follows the last."""
        places, length = np.arange(low, high), self.lengths[document]
        if self.masks is None or self.parts[document] != len(self.arrays) - 1:
            return places >= self.prompts[document]
        flags = self.masks[self.firsts[document] + np.minimum(places, length - 1)]
        return (flags & np.where(places < length, _LEARNT, _END_LEARNT)) > 0

    def ids(self, document: int, low: int, high: int) -> Int[np.ndarray, " T"]:
        """A slice of the document as the model sees it, between its start and end tokens."""
        first, length = self.firsts[document], self.lengths[document]
        own = self.arrays[self.parts[document]][first : first + length][max(low - 1, 0) : high - 1]
        return np.concatenate([[self.start_id][low:], own, [self.end_id] * int(high > length + 1)]).astype(
            np.int32
        )


class Inputs:
    """The files of one split, found and checked before any work."""

    def __init__(self, names: list[str], data: DataTable, output: Path) -> None:
        self._fields = Fields(data.text_field, None, data.prompt_field)
        pairs = {name: binidx_files(name) for name in names}
        self.binidx = [pair for name in names for pair in pairs[name]]
        self._sources = find_sources(
            [name for name in names if not pairs[name]],
            format=data.format,
            lines=data.lines,
            skip=lambda source: Path(source.location).resolve().is_relative_to(output.resolve()),
        )
        if self.binidx and data.prompt_field:
            raise UsageError(f"{self.binidx[0][0]} has no fields, so it cannot go with data.prompt_field.")
        for pair in self.binidx:
            read_binidx(*pair)
        for source in self._sources:
            if source.size is None:
                raise DataError(
                    f"Training reads its data more than once, and {source.name} is a stream. Save it."
                )
            check_fields(source, self._fields)
        self._files = inputs.Inputs(self._sources)
        # These are read in place for as long as the run lasts.
        self.mapped = inputs.Inputs([_source(file) for pair in self.binidx for file in pair])

    def digests(self) -> list[str]:
        return [*self._files.digests(), *self.mapped.digests()]

    def texts(self) -> Iterator[str]:
        rows = (row for _, row in self._files.rows(self._fields))
        return (text for row in rows for text in (row.context, row.text) if isinstance(text, str))

    def corpus(
        self, cache: Path, tokenizer: Tokenizer | None, config: Config, template: str | None = None
    ) -> Corpus:
        """Tokenise into files named after `cache`, unless that is done."""
        vocab_size, (start_id, (end_id, *_)) = config.vocab_size, special_ids(config, tokenizer)
        found = [_from_binidx(*pair, vocab_size, end_id) for pair in self.binidx]
        ids, index, mask = map(cache.with_suffix, (".ids", ".npy", ".mask"))
        if self._sources:
            dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
            # Version 1 of a run may have no such file. Tokenising again gives the same ids.
            sealed = cache.with_suffix(".checksum")
            if not (sealed.exists() and sealed.read_bytes() == _checksum(ids, index, mask)):
                if sealed.exists():
                    warnings.warn(f"{ids} or its index is damaged. Tokenising again.", stacklevel=1)
                chat_format = choose_template(template or likely_template(vocab_size))
                self._tokenise(ids, index, mask, dtype, _RowEncoder(tokenizer, config, chat_format))
                with replacing(sealed) as draft:
                    draft.write_bytes(_checksum(ids, index, mask))
            lengths, prompts = np.load(index)
            found.append((np.memmap(ids, dtype, "r"), lengths.cumsum() - lengths, lengths, prompts))
        arrays, *columns = zip(*found, strict=True)
        parts = np.repeat(np.arange(len(found)), list(map(len, columns[0])))
        firsts, lengths, prompts = map(np.concatenate, columns)
        masks = np.memmap(mask, np.uint8, "r") if mask.exists() else None
        return Corpus(list(arrays), parts, firsts, lengths, prompts, start_id, end_id, masks)

    def _tokenise(self, ids: Path, index: Path, mask: Path, dtype: np.dtype, encoder: "_RowEncoder") -> None:
        lengths, prompts = array("q"), array("q")
        failed, first_fault, total = 0, "", 0
        mask.unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            file, masks = stack.enter_context(stack.enter_context(replacing(ids)).open("wb")), None
            bar = stack.enter_context(TokenBar("Tokenising"))
            for n, row in self._files.rows(dataclasses.replace(self._fields, chats=True)):
                try:
                    document, prompt, flags = encoder.encode(row)
                except (UsageError, TokenizerError) as error:
                    failed += 1
                    first_fault = first_fault or f"row {row.row} of {self._sources[n].name}: {error}"
                    continue
                if flags is not None and masks is None:  # Until the first conversation, none was needed.
                    masks = stack.enter_context(stack.enter_context(replacing(mask)).open("wb"))
                    masks.writelines(flags.tobytes() for flags in map(_plain_flags, lengths, prompts))
                if len(document):
                    file.write(document.astype(dtype).tobytes())
                    if masks is not None:
                        masks.write(
                            (_plain_flags(len(document), prompt) if flags is None else flags).tobytes()
                        )
                    lengths.append(len(document))
                    prompts.append(prompt)
                    bar.show((n + row.done) / len(self._sources), total := total + lengths[-1])
        if not lengths:
            raise DataError(
                f"{self._sources[0].name} has nothing to train on ({first_fault or 'it has no text'})."
            )
        if failed:
            warnings.warn(f"Left out {failed:,} bad rows. The first is {first_fault}", stacklevel=1)
        with replacing(index) as draft, draft.open("wb") as file:
            np.save(file, np.array([lengths, prompts]))


@dataclasses.dataclass
class _RowEncoder:
    tokenizer: Tokenizer | None
    config: Config
    template: Template

    def encode(self, row: Row) -> tuple[Ids, int, np.ndarray | None]:
        """Its ids, how many come before the first that is learnt, and for a conversation their flags."""
        if row.error:
            raise UsageError(row.error)
        context: Any = row.context
        text: Any = row.text
        earlier = []
        if is_chat(context):
            earlier, context = context, None
            text = text if is_chat(text) else [{"role": "assistant", "content": text}]
        prompt = NO_IDS if context is None else as_ids(context, self.tokenizer, self.config.vocab_size)
        if not is_chat(text):
            ids = as_ids(text, self.tokenizer, self.config.vocab_size)
            return np.concatenate([prompt, ids]), len(prompt), None
        ids, mask = self._chats.encode(
            [*earlier, *text], row.kept[TOOLS], start_token=False, first=len(earlier)
        )
        if not mask.any():
            raise UsageError("the conversation has no reply from the assistant to learn")
        flags = np.pad(mask, (len(prompt), 0)).astype(np.uint8) * _LEARNT
        return np.concatenate([prompt, ids]), int(flags.argmax()), flags

    @functools.cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.template, self.tokenizer, self.config)


def _plain_flags(length: int, prompt: int) -> np.ndarray:
    return ((np.arange(length) >= prompt) * _LEARNT | _END_LEARNT).astype(np.uint8)


def _source(file: Path) -> Source:
    return Source(str(file), file.stat().st_size, "", None, str(file))


def _checksum(ids: Path, index: Path, mask: Path) -> bytes:
    files = ids, index, *[mask] * mask.exists()
    return " ".join(digest(_source(file)) if file.exists() else "absent" for file in files).encode()


def _from_binidx(data: Path, index: Path, vocab_size: int, end_id: int) -> tuple[np.ndarray, ...]:
    """An end token parts documents, as the index does. It is dropped, since each is given one later."""
    tokens, edges = read_binidx(data, index)
    cuts = [edges]
    try:
        for low in range(0, len(tokens), _IDS_CHECKED_AT_ONCE):
            some = tokens[low : low + _IDS_CHECKED_AT_ONCE + 1]
            check_ids(np.array([some.min(), some.max()]), vocab_size)
            cuts.append(low + 1 + np.flatnonzero(np.diff(some == end_id)))
    except UsageError as error:
        raise DataError(f"{data} was made with another tokenizer. {error}") from None
    edges = np.unique(np.concatenate(cuts))
    if not (kept := tokens[edges[:-1]] != end_id).any():
        raise DataError(f"{data} has nothing to train on (its documents are empty).")
    return tokens, edges[:-1][kept], np.diff(edges)[kept], np.zeros(kept.sum(), np.int64)
