"""An image's dimensions, from its first bytes. The bytes are a client's, so anything unreadable is None."""

import struct

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 64


def dimensions(head: bytes) -> tuple[int, int] | None:
    """The width and height of a PNG, JPEG, GIF, WebP or BMP."""
    try:
        width, height = _stated(head)
    except struct.error:
        return None
    return (width, height) if width > 0 and height > 0 else None


def _stated(head: bytes) -> tuple[int, ...]:
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return struct.unpack_from(">II", head, 16)
    if head.startswith(b"\xff\xd8"):
        return _jpeg(head)
    if head.startswith((b"GIF87a", b"GIF89a")):
        return struct.unpack_from("<HH", head, 6)
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return _webp(head)
    if head.startswith(b"BM"):
        width, height = struct.unpack_from("<ii", head, 18)
        return width, abs(height)  # negative when the rows run downwards
    return 0, 0


def _jpeg(head: bytes) -> tuple[int, int]:
    offset = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", head, offset)
        if lead != 0xFF:
            break
        if marker in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", head, offset + 5)
            return width, height
        offset += 1 if marker == 0xFF else 2 + length  # 0xFF is padding
    return 0, 0


def _webp(head: bytes) -> tuple[int, int]:
    match head[12:16]:
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", head, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", head, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8X":
            width, height = struct.unpack_from("3s3s", head, 24)
            return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    return 0, 0
