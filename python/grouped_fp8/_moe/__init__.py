"""The expert layer."""

from . import twin  # noqa: F401 (it gives the layer's operator its Python kernel)
