"""`python -m tests.interface` writes interface.txt and docs/api.md again."""

from tests.interface.test_interface import FILES

for path, make in FILES.items():
    path.write_text(make(), encoding="utf-8")
