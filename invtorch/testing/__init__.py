"""Property tests for invertible layers. They need hypothesis, which `import invtorch` does not."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "invtorch.testing needs hypothesis: `pip install hypothesis`.", name=error.name
    ) from error

from ._check import check_function, check_module
from ._strategies import tensors

__all__ = ["check_function", "check_module", "tensors"]
