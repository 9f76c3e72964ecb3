"""Our flag, and the releases that may take it. This loads beside any release."""

from .._engines import BACKEND
from .._engines.releases import Releases

FLAG = f"--moe-runner-backend {BACKEND}"
RELEASES = Releases("SGLang", oldest=(1, 0), newest=(1, 0))


def is_named() -> bool:
    from sglang.srt.layers.moe.utils import get_moe_runner_backend

    return get_moe_runner_backend().value == BACKEND
