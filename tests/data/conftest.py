import pytest

from rwkv_jax.data.finding import find_sources


@pytest.fixture
def save(tmp_path):
    def save(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return find_sources([tmp_path / name], **options)[0]

    return save
