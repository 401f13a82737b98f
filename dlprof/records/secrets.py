"""Keeps credentials out of records, which people share."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

WITHHELD = "<withheld>"
# A shorter secret is withheld under its key, but not sought in other text.
SOUGHT_LENGTH = 6

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|pwd|secrets?|credentials?|auth|authorization|cookie|sig|signature"
    r"|sas|token|apikey|(api|access|secret|private|account|license)_key(_id)?)$"
)
_VOCABULARY = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|image|special|per)_token$"
)
_NAMED = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*"""
    r"""(?:"([^"]+)"|'([^']+)'|((?:Bearer |Basic )?[^\s&;,"'()\[\]{}=]+=*))"""
)
_PATTERNS = (
    re.compile(r"://[^/\s:@]*:(?!\d{2,5}/)([^\s]+?)@(?=[^@\s/]+(?:[/\s]|$))"),  # user:password@host
    re.compile(r"https?://([^/\s:@]{16,})@"),  # token@host
    re.compile(r"[?&](?:key|code)=([^&\s]+)"),
    re.compile(r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|A[KS]IA[0-9A-Z]{16}|sk-[\w-]{20,})"),
    re.compile(r"Bearer ([\w.~+/=-]{8,})"),
)
_PARAMETER = re.compile(r"[?&;]([\w.-]+)=([^&;\s\"']+)")
_MAY_HOLD_ONE = re.compile(r"[=:]|hf_|gh._|A[KS]IA|sk-|Bearer")


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)


class Secrets:
    """Those that a run was given, which may turn up again in an error or a file's name."""

    def __init__(self, given: Any = None, others: Iterable[str] = ()) -> None:
        found = {*_secrets_in(given), *others}
        self._known = sorted(
            (each for each in found if len(each) >= SOUGHT_LENGTH), key=len, reverse=True
        )

    def out_of_text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, WITHHELD)
        for start, end in sorted(_spans(text), reverse=True):
            text = text[:start] + WITHHELD + text[end:]
        return text

    def out_of(self, value: Any, name: str = "") -> Any:
        """A value of the config, or a command's arguments, where names tell what is secret."""
        if isinstance(value, dict):
            is_all = is_secret_name(name)
            return {
                key: self.out_of(item, name if is_all else str(key)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.out_of(item, flag or name) for flag, item in _flagged(value)]
        if _is_secret(name, value):
            return WITHHELD
        return self.out_of_text(value) if isinstance(value, str) else value


def _is_secret(name: str, value: Any) -> bool:
    return (
        type(value) in (str, int)
        and value != ""
        and is_secret_name(name)
        and not str(value).startswith("${")
    )


def _flagged(words: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each word, with the flag before it, as in `--token VALUE`."""
    for before, word in zip([None, *words], words, strict=False):
        is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
        yield before if is_flag and not str(word).startswith("--") else "", word  # type: ignore[misc]


def _spans(text: str) -> list[tuple[int, int]]:
    if not _MAY_HOLD_ONE.search(text):
        return []
    spans = [match.span(1) for pattern in _PATTERNS for match in pattern.finditer(text)]
    for pattern in (_PARAMETER, _NAMED):
        named = (
            m for m in pattern.finditer(text) if is_secret_name(m[1]) and m[m.lastindex or 0] != "$"
        )
        spans += [match.span(match.lastindex or 0) for match in named]
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, name if is_secret_name(name) else str(key))
    elif isinstance(value, list):
        for flag, item in _flagged(value):
            yield from _secrets_in(item, flag or name)
    elif _is_secret(name, value):
        yield str(value)
    elif isinstance(value, str):
        yield from (value[start:end] for start, end in _spans(value))
