"""The obstore store for each bucket, with the user's usual credentials."""

import os
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from importlib.util import find_spec
from typing import Any

from dlprof.errors import ConfigError

RETRIES = 8
FIRST_BACKOFF, LONGEST_BACKOFF = timedelta(seconds=0.1), timedelta(seconds=5)
# botocore renews credentials at least ten minutes before they expire.
CREDENTIALS_LAST = timedelta(minutes=9)
# A change in one of these makes a new store, as when someone corrects a key in a notebook.
IDENTITY = (
    "AWS_ENDPOINT_URL",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
)
ROLE_VARIABLES = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_")

# Here and not in datasets, which so pickle plainly and carry no credential.
_stores: dict[tuple[Any, ...], Any] = {}


class CredentialsError(Exception):
    """The message is the kind of failure only, since botocore's own can quote a secret."""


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
    """Whether the bucket is being read without credentials."""
    settings = getattr(_stores.get(_key(bucket_url)), "config", {})
    return settings.get("skip_signature") == "true"


def _key(bucket_url: str) -> tuple[Any, ...]:
    return os.getpid(), bucket_url, *map(os.environ.get, IDENTITY)


def _new_store(bucket_url: str) -> Any:
    from obstore.store import from_url

    is_s3 = bucket_url.startswith(("s3://", "s3a://"))
    options = _s3_options() if is_s3 else {}
    if options.get("endpoint", bucket_url).startswith("http://"):
        options["client_options"] = {"allow_http": True}
    backoff = {"init_backoff": FIRST_BACKOFF, "max_backoff": LONGEST_BACKOFF, "base": 2}
    options["retry_config"] = {
        "max_retries": RETRIES,
        "backoff": backoff,
        "retry_timeout": timedelta(minutes=3),
    }
    return from_url(bucket_url, **options)


def _s3_options() -> dict[str, Any]:
    """obstore reads the AWS variables by itself, but none of the files in ~/.aws."""
    variable = os.environ.get
    options: dict[str, Any] = {
        "endpoint": variable("AWS_ENDPOINT_URL_S3")
        or variable("AWS_ENDPOINT_URL")
        or variable("AWS_ENDPOINT"),
        "region": variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"),
    }
    has_keys = bool(variable("AWS_ACCESS_KEY_ID"))
    is_anonymous = variable("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1")
    is_complete = (has_keys or is_anonymous) and options["region"] and not variable("AWS_PROFILE")
    if not is_complete and find_spec("botocore"):
        from_profile = _profile_options(with_credentials=not (has_keys or is_anonymous))
        options |= {name: value for name, value in from_profile.items() if not options.get(name)}
    elif not has_keys and variable("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        # obstore does not know this variable, and would ask the metadata service anyway.
        options["skip_signature"] = not any(name.startswith(ROLE_VARIABLES) for name in os.environ)
    return {name: value for name, value in options.items() if value}


def _profile_options(with_credentials: bool) -> dict[str, Any]:
    from botocore.session import Session

    session = Session()
    profile = _asking_botocore(session.get_scoped_config)
    options = {"endpoint": profile.get("endpoint_url"), "region": profile.get("region")}
    if not with_credentials:
        return options
    credentials = _asking_botocore(session.get_credentials)
    if credentials is None:
        return options | {"skip_signature": True}  # the bucket may be public

    def provide() -> dict[str, Any]:
        current = _asking_botocore(credentials.get_frozen_credentials)
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(timezone.utc) + CREDENTIALS_LAST,
        }

    provide()  # a login that has expired fails here, and not deep inside a request
    return options | {"credential_provider": provide}


def _asking_botocore(question: Callable[[], Any]) -> Any:
    try:
        return question()
    except Exception as error:
        raise CredentialsError(type(error).__name__) from None
