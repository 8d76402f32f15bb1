"""Keeping the secrets of URLs out of names and messages."""

import re

# A lone name before "@" is a token on the web. Elsewhere it is part of the place, as in Azure's container.
_USER = re.compile(r"(\bhttps?://|://(?=[^/@]*:))[^/\n]*@", re.IGNORECASE)
# Except on the web, "?" may be part of a glob.
_QUERY = re.compile(r"(\bhttps?://[^?#\n]*|://[^?\n]*(?=\?[\w-]+=))[?#](?:(?!::)\S)*", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """`text`, with the user, password and query of each URL in it removed."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text)) if "://" in text else text


def explained(error: BaseException, url: str) -> str:
    """The message of `error`, which a driver may have built from any part of `url`."""
    text = str(error) or type(error).__name__
    for secret in re.findall(r"://[^/:]*:([^/]+)@|https?://[^?]*(\?.+)", url):
        text = text.replace("".join(secret), "")
    return without_secrets(text)
