"""Writes official tensors as other tools' converters do. It shares no code with the library."""

import json
import re
import struct

import gguf
import numpy as np
from safetensors.numpy import save_file

from rwkv_jax.checkpoints.containers import open_container
from tests.checkpoints.pth_writer import write_pth

FACTOR = re.compile(r"[wavg][12]$")
RWKV_CPP_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q5_0": 7, "Q5_1": 8, "Q8_0": 9}


def read_all(container):
    arrays = {name: tensor.read() for name, tensor in container.tensors.items()}
    for name, array in arrays.items():
        assert (array.shape, array.dtype) == (container.tensors[name].shape, container.tensors[name].dtype)
        assert array.flags.c_contiguous and array.flags.owndata
    return arrays


def stored(path):
    return read_all(open_container(path))


def assert_same(found, expected):
    """The same names, shapes and values, in whatever dtype, apart from three tensors that nothing reads."""
    unread = {f"blocks.0.att.v{digit}" for digit in range(3)}
    assert found.keys() - unread == expected.keys() - unread
    for name in expected.keys() - unread:
        np.testing.assert_array_equal(found[name].astype("f"), expected[name].astype("f"), name, strict=True)


def save(tensors, path, metadata=None):
    path.parent.mkdir(exist_ok=True)
    save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, path, metadata)
    return path


def web_rwkv_tensors(tensors):
    width, written = tensors["emb.weight"].shape[1], {}
    for name, x in tensors.items():
        if name.endswith(("time_decay", "time_faaaa")) and x.size < width:
            x = np.tile(x[:, None], (1, width // x.size))
        x = x.mT if FACTOR.search(name) or name.endswith("time_state") else x
        written[name.replace("time_faaaa", "time_first").replace("time_maa", "time_mix")] = x.astype("f2")
    return written


def transformers_name(name):
    for old, new in [(".att.", ".attention."), (".ffn.", ".feed_forward."), ("ln0", "pre_ln")]:
        name = name.replace(old, new)
    for word in ("key", "value", "receptance", "gate"):
        name = re.sub(f"time_mix_{word[0]}$", f"time_mix_{word}", name)
    return name if name == "head.weight" else "rwkv." + name.replace("emb.", "embeddings.")


def write_folder(folder, tensors, config=None, shards=1, suffix="safetensors"):
    folder.mkdir()
    stem, places = "model" if suffix == "safetensors" else "pytorch_model", {}
    for i in range(shards):
        file = f"{stem}.{suffix}" if shards == 1 else f"{stem}-{i + 1:05}-of-{shards:05}.{suffix}"
        part = dict(list(tensors.items())[i::shards])
        places |= dict.fromkeys(part, file)
        save(part, folder / file) if suffix == "safetensors" else write_pth(folder / file, part)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gguf(path, tensors, header, architecture="rwkv6", quantised=None):
    """`quantised` gives the type of each tensor that is already in blocks of bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in header.items():
        writer.add_key_value(key.format(architecture), value, gguf.GGUFValueType.get_type(value))
    for name, x in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(x), raw_dtype=(quantised or {}).get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_rwkv6_tensors(tensors, rescale_every=0, fused=True):
    """The names come from llama.cpp's own table, which starts from those of the transformers repos."""
    table, written = gguf.get_tensor_name_map(gguf.MODEL_ARCH.RWKV6, 16), {}
    for name, x in tensors.items():
        new = table.get_name(transformers_name(name), try_suffixes=(".weight", ".bias"))
        x = x.astype("f").mT if FACTOR.search(name) else x.astype("f").squeeze()
        if rescale_every and name.endswith(("att.output.weight", "ffn.value.weight")):
            x = x / 2 ** (int(name.split(".")[1]) // rescale_every)
        written[new if new.endswith((".weight", ".bias")) else f"{new}.weight"] = x
    for name in [name for name in written if fused and name.endswith("time_mix_lerp_x.weight")]:
        rows = [written.pop(name.replace("lerp_x", f"lerp_{q}")) for q in "wkvrg"]
        written[name.replace("lerp_x", "lerp_fused")] = np.stack(rows)[:, None, None]
    return written


def rwkv_cpp_tensors(tensors):
    """For RWKV-4 to 6."""
    heads = tensors.get("blocks.0.att.time_faaaa", tensors.get("blocks.0.att.time_first")).shape[0]
    sixth, written = "blocks.0.att.time_maa_x" in tensors, {}
    fifth = "blocks.0.att.ln_x.weight" in tensors and not sixth
    for name, x in tensors.items():
        x = x.astype("f").squeeze() if ".time_" in name else x.astype("f")
        if FACTOR.search(name):
            x = x.mT
        elif name.endswith("time_faaaa"):
            x = x[..., None]
        elif name.endswith("time_decay") and sixth:
            x = x.reshape(heads, -1, 1)
        elif name.endswith("time_decay") and fifth:
            x = np.exp(-np.exp(x))
            x = x[..., None] if "blocks.0.att.gate.weight" in tensors else x.reshape(-1, 1, 1)
        elif name.endswith("time_decay"):
            x = -np.exp(x)
        elif name.endswith("time_first") and fifth:
            x = np.exp(x).reshape(-1, 1, 1)
        written[name] = x
    return written


def rwkv_cpp_record(name, code, shape, data=b""):
    return (
        struct.pack(f"<{3 + len(shape)}i", len(shape), len(name), code, *shape[::-1]) + name.encode() + data
    )


def write_rwkv_cpp(path, tensors, kinds=None, version=101):
    layers = sum(name.endswith("ln1.weight") for name in tensors)
    parts = [struct.pack("<6i", 0x67676D66, version, *tensors["emb.weight"].shape, layers, 0)]
    for name, x in tensors.items():
        kind = (kinds or {}).get(name, "F32")
        data = gguf.quantize(np.ascontiguousarray(x), gguf.GGMLQuantizationType[kind]).tobytes()
        parts.append(rwkv_cpp_record(name, RWKV_CPP_TYPES[kind], x.shape, data))
    path.write_bytes(b"".join(parts))
    return path


def official_folder_name(name):
    return name if name == "head.weight" else f"rwkv7.{name}"


def model_blocks_name(name):
    """transformers-rwkv's, in August 2026."""
    return name if name == "head.weight" else f"model.{name}"


def linear_attn_name(name):
    """transformers-rwkv's later names. Its vectors are flat."""
    outer = {"emb": "model.embed_tokens", "blocks.0.ln0": "model.embedding_norm", "ln_out": "model.norm"}
    owner, _, part = name.rpartition(".")
    if owner in outer or owner == "head":
        return f"{outer.get(owner, 'lm_head')}.{part}"
    words = {"blocks": "model.layers", "att": "linear_attn", "ffn": "mlp", "ln_x": "g_norm"}
    words |= {"ln1": "input_layernorm", "ln2": "post_attention_layernorm"}
    if ".att." in name:
        words |= {"receptance": "r_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
    return ".".join(words.get(word, word) for word in name.split("."))


def fla_name(name):
    """For what an adapter changes. The low-rank matrices are also transposed."""
    name = re.sub(r"att\.(receptance|key|value|output)", lambda m: f"attn.{m[1][0]}_proj", name)
    name = re.sub(
        r"att\.([wavg])([12])$", lambda m: f"attn.{m[1]}_lora.lora.{2 * int(m[2]) - 2}.weight", name
    )
    return name.replace("blocks.", "model.layers.").replace(".att.", ".attn.").replace("ln1", "attn_norm")
