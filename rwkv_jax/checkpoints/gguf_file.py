"""Reads llama.cpp's GGUF files, through the gguf package."""

import struct
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from rwkv_jax.checkpoints.ggml import ggml_tensor, import_gguf
from rwkv_jax.checkpoints.tensor import Tensor
from rwkv_jax.errors import CheckpointError

TOKENS, TOKEN_KINDS = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"


def open_gguf(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the header's numbers, strings and vocabulary."""
    gguf = import_gguf(path)
    try:
        reader = _reader(gguf, path)
        header = {key: field.contents() for key, field in reader.fields.items() if field.types}
        for key in reader.fields.keys() & {TOKENS, TOKEN_KINDS}:
            # A field is the length of its key, the key, the type of its value, and that value.
            header[key] = [] if key in header else reader.array(reader.fields[key].offset + 12 + len(key))
        if header.get("split.count", 1) > 1:
            raise CheckpointError(
                f"{path} is one of {header['split.count']} parts. Join them with `llama-gguf-split --merge`."
            )
        tensors = {
            t.name: ggml_tensor(
                path, t.name, t.tensor_type.name, tuple(reversed(t.shape.tolist())), t.data_offset
            )[0]
            for t in reader.tensors
        }
    except CheckpointError:
        raise
    except Exception as error:  # The reader raises almost any type on bad bytes.
        raise CheckpointError(
            f"{path} is a GGUF file that is truncated or damaged, or newer than the gguf package ({error}). "
            "Download it again, or upgrade gguf."
        ) from error
    return tensors, header


def _reader(gguf: ModuleType, path: Path) -> Any:
    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """The package's own reads on past the end of the file, and spends seconds on the vocabulary."""

        def _get(self, offset: int, dtype: Any, count: int = 1, *rest: Any, **options: Any) -> np.ndarray:
            if self.byte_order != "I":
                raise CheckpointError(f"{path} is big-endian. Convert it with `gguf-convert-endian`.")
            self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
            return super()._get(offset, dtype, count, *rest, **options)

        def _get_field_parts(self, start: int, kind: int) -> tuple[int, list[Any], list[int], list[Any]]:
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, kind)
            return self._skip_array(start) - start, [], [], []

        def array(self, start: int) -> list[Any]:
            """Numbers, or strings as bytes. `_skip_array` has checked their extent."""
            data = memoryview(self.data)
            kind, count = struct.unpack_from("<IQ", data, start)
            end, strings = start + 12, []
            if kind in self.gguf_scalar_to_np:
                return list(np.frombuffer(data, self.gguf_scalar_to_np[kind], count, end).tolist())
            for _ in range(count if kind == gguf.GGUFValueType.STRING else 0):
                start, end = end + 8, end + 8 + struct.unpack_from("<Q", data, end)[0]
                strings.append(bytes(data[start:end]))
            return strings

        def _skip_array(self, start: int) -> int:
            kind, count = struct.unpack_from("<IQ", self.data, start)
            end = start + 12
            if kind in self.gguf_scalar_to_np:
                return self._require(end + count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize)
            self._require(end + count * 8)
            for _ in range(count):
                if kind == gguf.GGUFValueType.STRING:
                    end += 8 + struct.unpack_from("<Q", self.data, end)[0]
                else:
                    end = self._skip_array(end)
            return self._require(end)

        def _require(self, end: int) -> int:
            if end > len(self.data):
                raise ValueError("its header claims more data than the file holds")
            return end

    return Reader(path)
