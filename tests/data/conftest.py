from tests.data.samples import s3, scratch, server  # noqa: F401
