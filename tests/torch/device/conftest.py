from tests.torch.accelerate.conftest import small_tables_count  # noqa: F401
