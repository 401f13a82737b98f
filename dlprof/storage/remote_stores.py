"""Opens a bucket with the user's usual credentials, and turns obstore's errors into one line."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dlprof.errors import ConfigError, DataError

RETRIES = 8
FIRST_BACKOFF, LONGEST_BACKOFF = timedelta(seconds=0.1), timedelta(seconds=5)
# A download may take any time, for as long as bytes keep coming.
LONGEST_REQUEST, SILENCE = timedelta(days=1), timedelta(seconds=30)
# botocore renews credentials at least ten minutes before they expire.
CREDENTIALS_LIFETIME = timedelta(minutes=9)
# A change in one of these makes a new store, as when someone corrects a key in a notebook.
STORE_VARIABLES = (
    *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    *("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_CA_BUNDLE", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SKIP_SIGNATURE"),
)
ROLE_VARIABLES = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_")

# Kept here and not on datasets, so that datasets can be pickled and carry no credentials.
_stores: dict[tuple[Any, ...], Any] = {}


class CredentialsError(Exception):
    """AWS credentials did not load. It omits botocore's message, which can quote a secret."""


def require_obstore(url: str) -> None:
    if find_spec("obstore") is None:
        raise ConfigError(
            f"{url} is a URL, and reading one needs obstore, which is not installed. "
            "Install it with: pip install obstore boto3"
        )


def store_for(bucket_url: str) -> Any:
    key = _key(bucket_url)
    if key not in _stores:
        _stores.setdefault(key, _new_store(bucket_url))  # of two threads, the first wins
    return _stores[key]


def is_unsigned(bucket_url: str) -> bool:
    """Return whether the bucket is being read without credentials."""
    settings = getattr(_stores.get(_key(bucket_url)), "config", {})
    return settings.get("skip_signature") == "true"


def _key(bucket_url: str) -> tuple[Any, ...]:
    return os.getpid(), bucket_url, *map(os.environ.get, STORE_VARIABLES)


def _new_store(bucket_url: str) -> Any:
    from obstore.store import from_url

    is_s3 = bucket_url.startswith(("s3://", "s3a://"))
    options = _s3_options() if is_s3 else {}
    client: dict[str, Any]
    options["client_options"] = client = {"timeout": LONGEST_REQUEST, "read_timeout": SILENCE}
    client["allow_http"] = options.get("endpoint", bucket_url).startswith("http://")
    if bundle := options.pop("ca_bundle", None):
        client["root_certificate"] = _certificates(bundle)
    backoff = {"init_backoff": FIRST_BACKOFF, "max_backoff": LONGEST_BACKOFF, "base": 2}
    options["retry_config"] = {
        "max_retries": RETRIES,
        "backoff": backoff,
        "retry_timeout": timedelta(minutes=3),
    }
    return from_url(bucket_url, **options)


def _certificates(bundle: str) -> bytes:
    try:
        return Path(bundle).expanduser().read_bytes()
    except OSError as error:
        raise RemoteError(
            f"The certificates in {bundle} cannot be read: {error.strerror}. Correct "
            "AWS_CA_BUNDLE, or the profile's ca_bundle"
        ) from None


def _s3_options() -> dict[str, Any]:
    """Return the S3 store's options. obstore reads the AWS variables itself, but not ~/.aws."""
    variable = os.environ.get
    options: dict[str, Any] = {
        "endpoint": variable("AWS_ENDPOINT_URL_S3")
        or variable("AWS_ENDPOINT_URL")
        or variable("AWS_ENDPOINT"),
        "region": variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"),
        "ca_bundle": variable("AWS_CA_BUNDLE"),
    }
    has_keys = bool(variable("AWS_ACCESS_KEY_ID"))
    is_anonymous = variable("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1")
    if find_spec("botocore"):
        from_profile = _profile_options(with_credentials=not (has_keys or is_anonymous))
        options |= {name: value for name, value in from_profile.items() if not options.get(name)}
    elif not has_keys and variable("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        # obstore does not know this variable, and would ask the metadata service anyway.
        options["skip_signature"] = not any(name.startswith(ROLE_VARIABLES) for name in os.environ)
    return {name: value for name, value in options.items() if value}


def _profile_options(with_credentials: bool) -> dict[str, Any]:
    from botocore.session import Session

    session = Session()
    profile = _call_botocore(session.get_scoped_config)
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    options = {
        "endpoint": services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url"),
        "region": profile.get("region"),
        "ca_bundle": profile.get("ca_bundle"),
    }
    if not with_credentials:
        return options
    credentials = _call_botocore(session.get_credentials)
    if credentials is None:
        return options | {"skip_signature": True}  # the bucket may be public

    def provide() -> dict[str, Any]:
        current = _call_botocore(credentials.get_frozen_credentials)
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(timezone.utc) + CREDENTIALS_LIFETIME,
        }

    provide()  # a login that has expired fails here, and not deep inside a request
    return options | {"credential_provider": provide}


def list_with_botocore(bucket_url: str, folder: str, is_flat: bool) -> Iterator[dict[str, Any]]:
    """List an S3 folder in which obstore has met a key that it refuses, and leave such keys out."""
    from botocore import UNSIGNED, exceptions
    from botocore.config import Config
    from botocore.session import Session

    options, settings = _s3_options(), Config(signature_version=UNSIGNED)
    client = Session().create_client(
        "s3",
        options.get("region"),
        endpoint_url=options.get("endpoint"),
        config=settings if is_unsigned(bucket_url) else None,
    )
    asked = {"Bucket": bucket_url.partition("://")[2], "Prefix": folder and f"{folder}/"}
    pages = client.get_paginator("list_objects_v2").paginate(**asked, Delimiter="/" * is_flat)
    try:
        found = [each for page in pages for each in page.get("Contents", ())]
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise RemoteError(f"Cannot list {bucket_url}/{folder} ({type(error).__name__})") from None
    if odd := [each["Key"] for each in found if ODD_KEY.search(each["Key"])]:
        warnings.warn(
            f"dlprof leaves out {len(odd):,} of the objects in {bucket_url}/{folder}, whose keys "
            f"it cannot ask for, such as {odd[0]!r}",
            stacklevel=1,
        )
    for each in found:
        if not ODD_KEY.search(each["Key"]):
            yield {"path": each["Key"].removesuffix("/"), "size": each["Size"]}


def _call_botocore(question: Callable[[], Any]) -> Any:
    try:
        return question()
    except Exception as error:
        raise CredentialsError(type(error).__name__) from None


ODD_KEY = re.compile(r"^/|//|(^|/)\.\.?(/|$)|[\x00-\x1f\x7f]")
S3_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
CUT_OFF = re.compile(r"response body|body error|IncompleteBody|UnexpectedEof", re.IGNORECASE)
NO_CONNECTION = re.compile(r"error sending request|timed out", re.IGNORECASE)


class RemoteError(DataError):
    """An object or a listing that cannot be read."""


class MissingObject(RemoteError):
    pass


class CutOff(RemoteError):
    """The connection dropped in the middle of an answer."""


class OddKey(RemoteError):
    """A listing has a key that is no path, such as one with two slashes in a row."""


def changed_error(url: str) -> RemoteError:
    return RemoteError(
        f"{url} changed while it was being read. Try again once nothing is writing to it"
    )


def explain_error(url: str, error: Exception, is_unsigned: bool = False) -> RemoteError:
    """Turn an obstore error into a one-line error. Copy only known words from it, since it quotes
    the server's answer, which can hold a key or a signature."""
    text, kind = str(error), type(error).__name__
    status = _first_group(r"status code: (\d{3})", text)
    code = _first_group(r"<Code>([A-Za-z]+)</Code>", text)
    answer = " ".join(filter(None, [status, code])) or kind
    is_s3 = url.startswith("s3")
    start = f"Cannot read {url}:"
    if re.search("empty path segment|EmptySegment|illegal character sequence|BadSegment", text):
        return OddKey(f"{start} a key there has an empty or a special part, as in a//b. Rename it")
    if credentials := _first_group(rf"{CredentialsError.__name__}: (\w+)", f"{kind}: {text}"):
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
        return changed_error(url)
    if "Received redirect" in text or code in ("PermanentRedirect", "AuthorizationHeaderMalformed"):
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
        host = _first_group(r"https?://(?:[^/\s@]*@)?([\w.:\[\]-]+)", text) or "the server"
        where = "AWS_ENDPOINT_URL" if is_s3 else "the URL"
        return RemoteError(
            f"{start} {host} gave no answer after every retry. Check the network and {where}"
        )
    return RemoteError(
        f"{start} obstore refused it ({kind}). Check the URL and the store's variables"
    )


def _first_group(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None
