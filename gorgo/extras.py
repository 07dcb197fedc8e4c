"""Packages that only some parts of gorgo need."""

import importlib
from types import ModuleType

from gorgo.errors import BackendError


class MissingExtraError(BackendError, ImportError):
    """Either kind of error may be what a caller catches."""


def require(package: str, extra: str) -> ModuleType:
    """Import a package that `gorgo.<extra>` needs, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingExtraError(
            f"gorgo.{extra} needs the {package} package. Install gorgo's `{extra}` extra: "
            f"pip install '.[{extra}]' in gorgo's checkout, or pip install {package}."
        ) from error
