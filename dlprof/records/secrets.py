"""Keeps credentials out of records, which people share."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

WITHHELD = "<withheld>"
# A shorter secret is withheld under its key, but not sought in other text.
SOUGHT_LENGTH = 6

_SERVICES = (
    "api|access|secret|private|account|license|auth|client|app|session|subscription|master|admin"
    "|encryption|signing|storage|storage_options|s3|aws|gcs|gcp|azure|minio|r2|oss|ssh|db|wandb"
    "|comet|neptune|clearml|mlflow|swanlab|hf|hub|huggingface|kaggle|roboflow|openai|anthropic"
)
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secrets?|token|credentials?)$"  # also at the end of a longer word
    r"|(^|_)(pass|pwd?|creds|auth|authorization|cookie|sig|signature|sas"
    rf"|({_SERVICES})_?(key(_id)?|pass))$"
)
# Names of tokenizers' tokens, of filters and of passes over the data.
_VOCABULARY = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|image|special|per|sub|next|class)_?token$"
    r"|(^|_)(low|high|band|first|second|single|multi|one|two|forward|backward|per|num|n)_pass$"
)
# Any other `key` usually names a field, unless its value looks generated.
_DOUBTFUL_NAME = re.compile(r"key$", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"\d{1,3}|\d\.\d+")
_GENERATED = re.compile(r"(?=.*\d.*\d.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=]{20,}")

_QUOTED = r""""([^"]+)"|'([^']+)'"""
# In each of these, the first group is a name and the last that matched is its value.
_NAMED = (
    re.compile(r"[?&;]([\w.-]+)=([^&;\s\"']+)"),
    re.compile(rf"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*(?:{_QUOTED}|([^\s&;,"'()\[\]{{}}=]+=*))"""),
    re.compile(r"""(?<![^\s"'])\+*([\w.-]+)=(?!["'])(\S*[^\s"'])"""),  # a word of a command
    re.compile(
        rf"""(?<![^\s"'])(--?[A-Za-z][\w.-]*)(?:\s|\\\n)+(?:{_QUOTED}|(?!--)(\S*[^\s"']))"""
    ),
    re.compile(r"^(--?[\w.-]+)=(.+)$"),  # an argument, which may have spaces
)
# In each of these, the last group that matched is the secret.
_PATTERNS = (
    re.compile(r"://[^/\s:@]*:(?!\d{2,5}/)([^\s]+?)@(?=[^@\s/]+(?:[/\s]|$))"),  # user:password@host
    re.compile(r"https?://([^/\s:@]{16,})@"),  # token@host
    re.compile(r"[?&](?:key|code)=([^&\s]+)"),
    re.compile(r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|A[KS]IA[0-9A-Z]{16}|sk-[\w-]{20,})"),
    re.compile(r"Bearer ([\w.~+/=-]{8,})"),
    re.compile(r"""(?i:authorization)["']?\s*[=:]\s*["']?[\w-]+ +([^\s"']+)"""),  # any scheme
    re.compile(r"""(?i:cookie): *([^"'\n]+)"""),
    re.compile(r"""(?i:storage.options)[^{]{0,8}\{[^}]*?\bkey["']?\s*[=:]\s*["']?([^\s,"'}]+)"""),
    re.compile(r"\blogin +(\w{20,})"),
)
_USER_FLAG = r"-[a-zA-Z]*u|-U|--user|--proxy-user"
# Not a URL, a Windows path or Docker's ids.
_USER_AND_PASSWORD = r"(?!\d+:\d+\b)[^\s:\"']*:(?![/\\])"
_LOGIN = re.compile(
    rf"""(?<![^\s"'])(?:{_USER_FLAG})[ =]*"""
    rf"""(?:"{_USER_AND_PASSWORD}([^"]+)"|'{_USER_AND_PASSWORD}([^']+)'"""
    rf"""|{_USER_AND_PASSWORD}(\S*[^\s"']))"""
)
_MAY_HOLD_ONE = re.compile(r"[=:]|(^|\s)-|hf_|gh._|A[KS]IA|sk-|Bearer|login")


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)


class Secrets:
    """Withholds credentials, including a run's own where they recur in an error or a file name."""

    def __init__(self, given: Any = None, others: Iterable[str] = ()) -> None:
        found = {*_secrets_in(given), *others}
        self._known = sorted(
            (each for each in found if len(each) >= SOUGHT_LENGTH), key=len, reverse=True
        )

    def out_of_text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, WITHHELD)
        for start, end in sorted(_secret_spans(text), reverse=True):
            text = text[:start] + WITHHELD + text[end:]
        return text

    def out_of(self, value: Any, name: str = "") -> Any:
        """Return a config value or a command's arguments with secrets withheld, by name too."""
        if isinstance(value, dict):
            return {
                key: self.out_of(item, _qualified_name(name, key)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.out_of(item, flag or name) for flag, item in _with_flags(value)]
        if _is_secret(name, value):
            return WITHHELD
        if isinstance(value, str) and value.startswith("{"):  # its flag qualifies its keys
            return self.out_of_text(f"{name} {value}").removeprefix(f"{name} ")
        return self.out_of_text(value) if isinstance(value, str) else value


def _qualified_name(outer: str, key: Any) -> str:
    """Return the name to judge `key` by: `outer` if that is secret, or else `outer.key`.

    The prefix matters: `key` is a secret inside `storage_options`.
    """
    return outer if is_secret_name(outer) else f"{outer}.{key}"


def _is_secret(name: str, value: Any) -> bool:
    if type(value) not in (str, int) or value == "" or str(value).startswith("${"):
        return False
    if _SMALL_NUMBER.fullmatch(str(value)):  # as in `--pass 2`
        return False
    if re.fullmatch(_USER_FLAG, name):
        return bool(re.match(_USER_AND_PASSWORD, str(value)))
    return is_secret_name(name) or bool(
        _DOUBTFUL_NAME.search(name) and _GENERATED.fullmatch(str(value))
    )


def _with_flags(words: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each word with the flag before it, if any, as in `--token VALUE`."""
    for before, word in zip([None, *words], words, strict=False):
        is_flag = isinstance(before, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", before)
        yield before if is_flag and not str(word).startswith("--") else "", word  # type: ignore[misc]


def _secret_spans(text: str) -> list[tuple[int, int]]:
    if not _MAY_HOLD_ONE.search(text):
        return []
    found = [match for pattern in (*_PATTERNS, _LOGIN) for match in pattern.finditer(text)]
    found += [match for pattern in _NAMED for match in _named_secrets(pattern, text)]
    merged: list[tuple[int, int]] = []
    for start, end in sorted(match.span(match.lastindex or 0) for match in found):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _named_secrets(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Yield matches with a secret name, also inside other values: `-c 'train.py --token X'`."""
    position = 0
    while match := pattern.search(text, position):
        value = match[match.lastindex or 0]
        is_secret = (
            value != "$" and not re.fullmatch(_USER_FLAG, match[1]) and _is_secret(match[1], value)
        )
        if is_secret:
            yield match
        position = match.end() if is_secret else match.end(1)


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, _qualified_name(name, key))
    elif isinstance(value, list):
        for flag, item in _with_flags(value):
            yield from _secrets_in(item, flag or name)
    elif _is_secret(name, value):
        yield str(value)
        if re.fullmatch(_USER_FLAG, name) or name.lower().endswith("authorization"):
            yield re.split("[: ]", str(value), maxsplit=1)[-1]  # without its user or its scheme
    elif isinstance(value, str):
        text = f"{name} {value}" if value.startswith("{") else value
        yield from (text[start:end] for start, end in _secret_spans(text))
