import pytest
from PIL import Image

from dlprof.datasets.sample_data import photograph


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for number in range(16):
        (root / str(number % 2)).mkdir(exist_ok=True)
        pixels = photograph(*((200, 150), (131, 177))[number % 2], seed=number)
        Image.fromarray(pixels).save(root / str(number % 2) / f"{number:02}.jpg", quality=90)
    return root
