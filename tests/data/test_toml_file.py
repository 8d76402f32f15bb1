import pytest

from rwkv_jax.data.toml_file import read_toml
from rwkv_jax.errors import UsageError


def test_a_config_from_notepad(tmp_path):
    content = "\ufeff# Été\r\noutput = 'runs\\new'\r\n[data]\r\ntrain = [\"C:\\\\Mes données\\\\a.csv\"]"
    (path := tmp_path / "a.toml").write_bytes(content.encode())
    assert read_toml(path) == {"output": r"runs\new", "data": {"train": [r"C:\Mes données\a.csv"]}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rb'output = "C:\Users\me"', "line 1.*single quotes"),
        (rb'output = "C:\models"', "line 1.*single quotes"),
        ("a = 1".encode("utf-16"), "saved as UTF-8"),
        ("# Été".encode("cp1252"), "saved as UTF-8"),
        (b"a = " + b"[" * 5000, "Cannot read the config"),
    ],
    ids=range(5),
)
def test_what_windows_spoils_is_named(tmp_path, content, message):
    (path := tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_toml(path)
