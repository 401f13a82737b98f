"""The types of config values, and tools that check, edit and instantiate a resolved config."""

import warnings

# Hydra 1.4 and OmegaConf 2.4 warn of calls that 1.3 and 2.3 need. A user can do nothing about ours.
_RESOLVED = r"hydra\.utils\.instantiate\(\) resolved"
warnings.filterwarnings(
    "ignore", f"register_new_resolver|The version_base|{_RESOLVED}", module=r"dlprof\."
)
warnings.filterwarnings("ignore", rf"{_RESOLVED} _target_='dlprof\.")  # Hydra makes the callback
