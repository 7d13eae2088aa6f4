import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    """The folder with tinyshakespeare.txt, lambada_test.jsonl and gpt-neo-configs/."""
    if not os.environ.get("GPTMESH_TEST_DATA"):
        pytest.skip("set GPTMESH_TEST_DATA to a folder with the public test data")
    return Path(os.environ["GPTMESH_TEST_DATA"])
