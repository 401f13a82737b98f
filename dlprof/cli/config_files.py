"""Lets Hydra read YAML files as Windows saves them.

Its own reader fails on UTF-16, and silently misses `# @package` after a byte order mark or `---`.
"""

import io
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from yaml import YAMLError

from dlprof.errors import ConfigError, DataError
from dlprof.system.text import read_text


class FileConfigSource(file_config_source.FileConfigSource):
    """It has Hydra's name for it, without which a launcher's jobs refuse it."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.is_file():
            return super().load_config(config_path)
        try:
            text = read_text(file)
            config = OmegaConf.load(io.StringIO(text))
        except DataError as error:
            raise ConfigError(f"{error}.") from None
        except (YAMLError, OSError) as error:
            problem = " ".join(str(error).replace('in "<file>", ', "at ").split())
            raise ConfigError(f"{file} is not a valid config: {problem}") from None
        return ConfigResult(
            config=config,
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(text.lstrip().removeprefix("---")),
        )


def install() -> None:
    Plugins.instance()  # first, since it registers Hydra's own
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource
