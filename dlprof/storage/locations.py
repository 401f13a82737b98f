"""Parses the data locations that the user names: local paths and URLs."""

import re
from pathlib import Path
from typing import Any, cast

from dlprof.errors import ConfigError
from dlprof.storage.remote import RemotePath
from dlprof.storage.remote_stores import require_obstore
from dlprof.system import text

Location = Path | RemotePath

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl", "http", "https")
_URL = re.compile(r"(\w+)://")
_PASSWORD = re.compile(r"(?<=://)[^/@:]*:(?!\d+/)[^@]*@|(?<=http://)[^/]*@|(?<=https://)[^/]*@")
_QUERY = re.compile(r"\?.*=.*")


def is_url(place: str) -> bool:
    return "://" in place and bool(_URL.match(place))


def parse_location(place: str | Location) -> Location:
    if isinstance(place, RemotePath):
        return place
    if isinstance(place, Path) or not is_url(place):
        return Path(place).expanduser()
    scheme, _, rest = place.partition("://")
    if scheme == "file":
        return Path(rest)
    url = _QUERY.sub("", _PASSWORD.sub("", place))
    if url != place:
        raise ConfigError(
            f"{url} came with a password or a query, which would end up in the records. Leave "
            "that out, and put credentials in the environment."
        )
    if scheme.lower() not in SCHEMES or not rest.partition("/")[0]:
        raise ConfigError(
            f"{url} is no URL that dlprof reads. Write s3://BUCKET/KEY, or the same with gs://, "
            "az://, http:// or https://."
        )
    require_obstore(url)
    return RemotePath(f"{scheme.lower()}://{rest}") / "."


def candidate_paths(root: Location, given: str) -> list[Location]:
    """Return the places that a path in the config may mean: as given, or relative to `root`."""
    return [parse_location(given)] if is_url(given) else [parse_location(given), root / given]


# The readers of text only call `read_bytes`, which both kinds of location have.
def read_json(file: Location) -> Any:
    return text.read_json(cast(Path, file))


def read_table(file: Location, required: tuple[str, ...]) -> list[tuple[int, dict[str, str]]]:
    return text.read_table(cast(Path, file), required)
