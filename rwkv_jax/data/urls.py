"""Keeping the secrets of URLs out of names and messages."""

import re

# A lone name before "@" is a token on the web. Elsewhere it is part of the place, as in Azure's container.
_USER = re.compile(r"(\bhttps?://|://(?=[^/@]*:))[^/\n]*@", re.IGNORECASE)
# A key is often pasted with its "/" unescaped. What follows the colon is then neither a port nor a path.
_PASSWORD = re.compile(r"(://)[^/:@\[\s]+:(?!:|\d*/)([^\s@]*)@")
# Except on the web, "?" may be part of a glob.
_QUERY = re.compile(r"(\bhttps?://[^?#\n]*|://[^?\n]*(?=\?[\w-]+=))[?#](?:(?!::)\S)*", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """`text`, with the user, password and query of each URL in it removed."""
    for pattern in (_USER, _PASSWORD, _QUERY) if "://" in text else ():
        text = pattern.sub(r"\1", text)
    return text


def explained(error: BaseException, url: str) -> str:
    """The message of `error`, which a driver may have built from any part of `url`."""
    text = str(error) or type(error).__name__
    for secret in re.findall(r"://[^/:]*:([^/]+)@|https?://[^?]*(\?.+)", url):
        text = text.replace("".join(secret), "")
    text = without_secrets(text)
    for _, password in _PASSWORD.findall(url):  # A driver parts it at each "/", as host and path.
        for part in filter(None, password.split("/")):
            text = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", "", text, flags=re.IGNORECASE)
    return text
