import pytest

from sparse_grad.recsys import read_table


@pytest.fixture
def read(tmp_path):
    def read(content, name="data", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return read
