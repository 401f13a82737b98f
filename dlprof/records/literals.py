"""Keeps the text of string literals and the tokens of URLs out of records, whatever they are named.

No list of patterns finds every secret there, so only what is plainly harmless stays.
"""

import re

HIDDEN = "..."
_COMMENT_OR_LITERAL = re.compile(
    r"""\s*#.*|(?P<quote>\"{3}|'{3}|["'])(?P<text>(?:\\.?|(?!(?P=quote)).)*)(?:(?P=quote)|$)"""
)
_HARMLESS = re.compile(
    r"\W{0,3}|[rwax][bt+]{0,2}|[A-Z]|RGBA?|BGR|[CHWTN]{3,4}|\*?\.[a-z]\w{1,4}|utf-?8|pt|np"
    r"|(u?int|float|bfloat)\d{1,2}|bool|(rgb|bgr)24|cpu|cuda(:\d)?|numpy|torch|pil|constant|reflect"
    r"|nearest|(bi|tri)?(linear|cubic)|max_length|longest|train|val|test"
)
_KEY = re.compile(r"[A-Za-z_.]{1,24}\d{0,2}")
_BEFORE_A_KEY = re.compile(r"([\w)\]]\[|\.(get|pop)\()$")
_LINE_OF_A_TRACEBACK = re.compile(
    r'(File "[^"\n]*", line \d+[^\n]*\n)((?:(?: *\|)? {4,}(?!File ").*\n?)+)'
)
_QUERY = re.compile(r"(?<=[\w/])\?[\w.%-]+=[^\s\"')]*")
_URL = re.compile(r"https?://[^\s\"']+")
_GENERATED_PART = re.compile(r"(?<=/)(?=[\w:-]*\d)[\w:-]{20,}(?![\w.:-]*\.\w)")


def without_literals(source: str) -> str:
    """Return a line of code with only keys and modes in its strings, and none in its comment."""

    def shown(match: re.Match[str]) -> str:
        if (text := match["text"]) is None:
            return "" if {"'", '"'} & set(match[0]) else match[0]
        before, after = source[: match.start()], source[match.end() :]
        is_an_item = before.rstrip()[-1:] in "{,"
        is_a_key = _BEFORE_A_KEY.search(before) or (after.startswith(": ") and is_an_item)
        is_kept = _HARMLESS.fullmatch(text) or (is_a_key and _KEY.fullmatch(text))
        return match[0] if is_kept else f"{match['quote']}{HIDDEN}{match['quote']}"

    return _COMMENT_OR_LITERAL.sub(shown, source)


def without_tokens(text: str) -> str:
    """Return text without its URLs' queries and generated parts, or its tracebacks' literals."""
    if 'File "' in text:
        text = _LINE_OF_A_TRACEBACK.sub(
            lambda match: match[1] + "\n".join(map(without_literals, match[2].split("\n"))), text
        )
    if "?" in text or "://" in text:
        text = _URL.sub(lambda url: _GENERATED_PART.sub(HIDDEN, url[0]), text)
        text = _QUERY.sub(f"?{HIDDEN}", text)
    return text
