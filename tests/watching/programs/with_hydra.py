"""Uses Hydra itself, and raises in mid-epoch."""

import hydra
from torch.utils.data import DataLoader


@hydra.main(version_base="1.3", config_path=None)
def main(config):
    for batch in DataLoader(range(100), config.batch_size):
        if batch[0] == 20:
            raise RuntimeError("diverged")


if __name__ == "__main__":
    main()
