"""A sound's length, from its first bytes and its size.

The bytes are a client's, so a stated length is believed only if a real encoder could have filled the file in that time.
"""

import struct

_USUAL_BYTES_PER_SECOND = 16_000  # 128 kbit/s
_OPUS_BYTES_PER_SECOND = 4_000  # Opus states no rate; 32 kbit/s is usual for speech
_LOWEST_BYTES_PER_SECOND = 100
_HIGHEST_LOSSY_BYTES_PER_SECOND = 64_000
_HIGHEST_BYTES_PER_SECOND = 1_536_000  # 192 kHz, 32 bits, stereo
_TAG_BYTES = 1 << 18  # what tags and cover art may add to a file, however short its sound
_MAX_WAV_CHUNKS = 16

_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_HERTZ = (44_100, 48_000, 32_000, 0)


def seconds(head: bytes, size: int) -> float:
    """Read from a WAV, FLAC, MP3, Ogg or MP4 header; otherwise as if the file were 128 kbit/s."""
    try:
        stated = _stated(head, size)
    except (struct.error, ZeroDivisionError):
        stated = 0
    highest = _HIGHEST_BYTES_PER_SECOND if head.startswith((b"RIFF", b"fLaC")) else _HIGHEST_LOSSY_BYTES_PER_SECOND
    if stated > 0 and (size - _TAG_BYTES) / highest <= stated <= size / _LOWEST_BYTES_PER_SECOND:
        return stated
    return size / _USUAL_BYTES_PER_SECOND


def _stated(head: bytes, size: int) -> float:
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        return _wav(head, size)
    if head.startswith(b"fLaC"):
        bits = int.from_bytes(head[18:26])
        return (bits & (1 << 36) - 1) / (bits >> 44)
    if head.startswith(b"OggS"):
        return _ogg(head, size)
    if head[4:8] == b"ftyp":
        return _mp4(head)
    return _mp3(head, size)


def _wav(head: bytes, size: int) -> float:
    offset, bytes_per_second = 12, 0
    for _ in range(_MAX_WAV_CHUNKS):
        name, length = struct.unpack_from("<4sI", head, offset)
        offset += 8
        if name == b"data":  # a recorder that streams leaves its length unset, so go by the file's
            return (size - offset) / bytes_per_second
        if name == b"fmt ":
            _, channels, hertz, stated_rate, _, bits = struct.unpack_from("<HHIIHH", head, offset)
            bytes_per_second = channels * hertz * bits // 8 or stated_rate
        offset += length + length % 2
    return 0


def _ogg(head: bytes, size: int) -> float:
    if head.startswith(b"OpusHead", 28):
        return size / _OPUS_BYTES_PER_SECOND
    if head.startswith(b"\x01vorbis", 28):
        nominal_bits_per_second: int = struct.unpack_from("<i", head, 48)[0]
        return size * 8 / nominal_bits_per_second
    return 0


def _mp4(head: bytes) -> float:
    if (offset := head.find(b"mvhd")) < 0:
        return 0  # the index is at the end of the file
    layout = ">24xIQ" if head.startswith(b"\x01", offset + 4) else ">16xII"
    ticks_per_second, ticks = struct.unpack_from(layout, head, offset)
    return float(ticks / ticks_per_second)


def _mp3(head: bytes, size: int) -> float:
    offset = 0
    if head.startswith(b"ID3"):
        a, b, c, d = struct.unpack_from("4B", head, 6)
        offset = 10 + (a << 21 | b << 14 | c << 7 | d)
    header: int = struct.unpack_from(">I", head, offset)[0]
    if header & 0xFFE60000 != 0xFFE20000:  # the sync word and layer III
        return 0
    version = header >> 19 & 3  # 3 is MPEG 1, 2 is MPEG 2, 0 is MPEG 2.5
    if (index := head.find(b"Xing", offset, offset + 48)) >= 0:  # the rate varies, and the frames are counted here
        flags, frames = struct.unpack_from(">II", head, index + 4)
        hertz = _MPEG1_HERTZ[header >> 10 & 3] / {3: 1, 2: 2}.get(version, 4)
        return float(frames * (1152 if version == 3 else 576) / hertz) if flags & 1 else 0
    kbits = (_MPEG1_KBITS if version == 3 else _MPEG2_KBITS)[header >> 12 & 15]
    return (size - offset) / (kbits * 125)
