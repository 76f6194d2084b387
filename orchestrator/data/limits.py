"""How large a packed file may turn out to be. docs/reference/data.md states these."""

from orchestrator.errors import BadInput

MAX_UNPACKED_BYTES = 4 << 30
MAX_WORKBOOK_BYTES = 1 << 30
MAX_WORKBOOK_CELLS = 30_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 4096


def require_unpackable(size: int, source: object, advice: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise BadInput(
            f"{source} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. {advice}"
        )
