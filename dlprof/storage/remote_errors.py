"""Turns obstore's errors into one line each. Only known words are taken from them, since they
quote the server's answer, which can hold a key or a signature."""

import re

from dlprof.errors import DataError
from dlprof.storage.remote_stores import CredentialsError

S3_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
CUT_OFF = re.compile(r"response body|body error|IncompleteBody|UnexpectedEof", re.IGNORECASE)
NO_CONNECTION = re.compile(r"error sending request|timed out", re.IGNORECASE)


class RemoteError(DataError):
    """An object or a listing that cannot be read."""


class MissingObject(RemoteError):
    pass


class CutOff(RemoteError):
    """The connection dropped in the middle of an answer."""


def changed(url: str) -> RemoteError:
    return RemoteError(
        f"{url} changed while it was being read. Try again once nothing is writing to it"
    )


def explained(url: str, error: Exception, is_unsigned: bool = False) -> RemoteError:
    text, kind = str(error), type(error).__name__
    status = _found(r"status code: (\d{3})", text)
    code = _found(r"<Code>([A-Za-z]+)</Code>", text)
    answer = " ".join(filter(None, [status, code])) or kind
    is_s3 = url.startswith("s3")
    start = f"Cannot read {url}:"
    if credentials := _found(rf"{CredentialsError.__name__}: (\w+)", f"{kind}: {text}"):
        return RemoteError(
            f"{start} your AWS credentials did not load ({credentials}). Check AWS_PROFILE and "
            "~/.aws, or renew them with aws sso login"
        )
    if code in ("NoSuchBucket", "ContainerNotFound"):
        where = ", and AWS_ENDPOINT_URL" if is_s3 else ""
        return RemoteError(f"{start} there is no such bucket. Check its name{where}")
    if status == "404" or isinstance(error, FileNotFoundError):
        return MissingObject(f"{start} there is no such object. Check the bucket and the name")
    if status == "412" or kind == "PreconditionError":
        return changed(url)
    if "redirect" in text or code in ("PermanentRedirect", "AuthorizationHeaderMalformed"):
        return RemoteError(f"{start} the bucket is in another region. Set AWS_REGION to its own")
    if is_s3 and is_unsigned and status in ("400", "401", "403"):
        return RemoteError(
            f"{start} no credentials were found, and access without any was denied ({answer}). "
            f"Set {S3_CREDENTIALS}"
        )
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
        which = f" ({S3_CREDENTIALS})" if is_s3 else ""
        return RemoteError(
            f"{start} access was denied ({answer}). Check your credentials{which}, and that they "
            "may list and read it"
        )
    if status in ("429", "503"):
        return RemoteError(
            f"{start} the server still throttles after every retry ({answer}). Use fewer workers, "
            "or try later"
        )
    if "PROPFIND" in text and status:
        return RemoteError(f"{start} this web server does not list folders ({answer}). Name a file")
    if status:
        return RemoteError(f"{start} the server answered {answer}. Check the URL, or try later")
    if "NotPartial" in text:
        return RemoteError(f"{start} the server does not send ranges of a file. Download it first")
    if CUT_OFF.search(text):
        return CutOff(f"{start} the connection dropped at every retry. Check the network")
    if NO_CONNECTION.search(text):
        host = _found(r"https?://(?:[^/\s@]*@)?([\w.:\[\]-]+)", text) or "the server"
        where = "AWS_ENDPOINT_URL" if is_s3 else "the URL"
        return RemoteError(
            f"{start} {host} gave no answer after every retry. Check the network and {where}"
        )
    return RemoteError(
        f"{start} obstore refused it ({kind}). Check the URL and the store's variables"
    )


def _found(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None
