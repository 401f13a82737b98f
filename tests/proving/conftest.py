import pytest

import changed


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    changed.generate(root := tmp_path_factory.mktemp("photos"))
    return root
