"""Plain text: a file, or each line of it, is a document."""

from rwkv_jax.data import formats
from rwkv_jax.data.fields import Fields
from rwkv_jax.data.formats import Records
from rwkv_jax.data.formats.stream import open_text
from rwkv_jax.data.sources import Source


def read(source: Source, fields: Fields) -> Records:
    fields.require([fields.text], source.name, source.partitions)
    with open_text(source, newline="\n") as stream:
        if source.format == "txt":
            text = stream.text.read(formats.ROW_LIMIT + 1)
            yield {fields.text: text}, stream.consume(text), None, float(source.size is not None)
            return
        for number, line in enumerate(stream.lines(), 1):
            error = stream.consume(line)
            if not line.isspace():
                text = line[:-2] if line.endswith("\r\n") else line.removesuffix("\n")
                yield {fields.text: text}, error, number, stream.done
