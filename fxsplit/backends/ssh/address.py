"""Device URLs. Each part is checked against what it may contain, so none can become an ssh option or shell syntax."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from fxsplit.errors import FxsplitError

_MAX_LENGTH = 1024
_URL = re.compile(
    r"ssh://(?:(?P<user>[^/]*)@)?(?P<name>\[[^/]*\]|[^/:?]*)(?::(?P<port>[^/?]*))?"
    r"(?:/(?P<device>[^?]*?)/?)?(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_PARTS = {
    "user": (r"\w[\w.@-]*", "The user may have letters, digits and . _ - @, and no password"),
    "name": (r"\w[\w.-]*|\[[0-9a-f:.]+\]", "The host must be a name, an address or a Host of your ssh config"),
    "port": (r"[1-9]\d{0,4}", "The port must be a number from 1 to 65535"),
    "device": (r"[a-z]+(:\d{1,3})?", "It must end in the host's device, such as /cuda:0 or /cpu"),
    "query": (r"python=(~/)?[\w./][\w./+@ -]*", "Its one option is ?python=PATH, of letters, digits and / . _ + @ -"),
}


@dataclass(frozen=True)
class SshHost:
    """A machine, and the interpreter on it that has fxsplit. What is None is left to the user's ssh config."""

    name: str
    user: str | None = None
    port: int | None = None
    python: str | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return (f"{self.user}@" if self.user else "") + name + (f":{self.port}" if self.port else "")


@dataclass(frozen=True)
class Address:
    host: SshHost
    device: str

    def __str__(self) -> str:
        return f"ssh://{self.host}/{self.device}" + (f"?python={self.host.python}" if self.host.python else "")


def is_remote(name: Any) -> bool:
    return isinstance(name, str) and name.strip().lower().startswith("ssh:")


def parse_address(url: str) -> Address:
    match = _URL.fullmatch(url.strip()) if len(url) <= _MAX_LENGTH else None
    if match is None:
        raise _refusal(url, f"It must begin with ssh:// and have at most {_MAX_LENGTH} characters")
    parts = {"device": ""} | {part: unquote(text) for part, text in match.groupdict().items() if text is not None}
    for part, text in parts.items():
        pattern, rule = _PARTS[part]
        if not re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII) or (part == "port" and int(text) > 65535):
            raise _refusal(url, rule)
    port = int(parts["port"]) if "port" in parts else None
    python = parts.get("query", "").partition("=")[2] or None
    return Address(SshHost(parts["name"].strip("[]"), parts.get("user"), port, python), parts["device"].lower())


def _refusal(url: str, rule: str) -> FxsplitError:
    shown = re.sub(r"(?<=//)([^/:@]*):[^/]*@", r"\1:***@", url[:200])
    return FxsplitError(f"{shown!r} is not a device. {rule}. Write ssh://[user@]host[:port]/cuda:0[?python=PATH].")
