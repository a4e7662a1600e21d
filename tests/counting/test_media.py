"""The samples were written by real encoders. Every image is 113 x 57 pixels, and every sound two seconds long."""

import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config import Model
from proxy.counting import images, media
from proxy.prompt import Media

SAMPLES = {path.name: path.read_bytes() for path in sorted((Path(__file__).parent / "samples").iterdir())}
IMAGES = [name for name in SAMPLES if name.endswith(("png", "jpg", "gif", "webp", "bmp"))]
SOUNDS = [name for name in SAMPLES if name not in IMAGES]


def sample(kind: str, name: str) -> Media:
    return Media(kind, len(SAMPLES[name]), SAMPLES[name][:2048])


def png(width: int, height: int) -> Media:
    return Media("image", 10_000, SAMPLES["plain.png"][:16] + struct.pack(">II", width, height))


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_costs_one_token_for_each_patch_that_it_touches(name):
    assert images.dimensions(SAMPLES[name]) == (113, 57)
    assert media.tokens(sample("image", name), Model()) == 5 * 3
    assert media.tokens(sample("image", name), Model(image_patch_pixels=16)) == 8 * 4


def test_a_fixed_price_wins_over_the_dimensions():
    assert media.tokens(png(4000, 3000), Model(image_tokens=256)) == 256


def test_a_huge_image_is_capped():
    assert media.tokens(png(2**31, 2**31), Model()) == 16_384


@pytest.mark.parametrize(
    "unseen", [Media("image"), Media("image", 9, b"not known"), png(0, 0), Media("file", 9, b"%PDF")]
)
def test_what_cannot_be_measured_counts_as_an_image_of_1024_pixels_square(unseen):
    assert media.tokens(unseen, Model()) == 37 * 37


def test_a_video_counts_as_several_images():
    assert media.tokens(Media("video"), Model(image_tokens=100)) == 800


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sounds_length_is_read_from_its_header(name):
    assert media.audio_ms(sample("audio", name)) == pytest.approx(2000, rel=0.07)  # encoders pad


def test_vorbis_goes_by_its_nominal_rate():
    head = b"OggS".ljust(28, b"\0") + b"\x01vorbis" + struct.pack("<IBIiii", 0, 2, 44_100, 0, 80_000, 0)

    assert media.audio_ms(Media("audio", 30_000, head)) == 3000


def test_a_sound_costs_by_the_second():
    assert media.tokens(sample("audio", "pcm.wav"), Model()) == 50
    assert media.tokens(sample("audio", "pcm.wav"), Model(audio_tokens_per_second=32)) == 64


def test_an_unknown_sound_goes_by_its_size_and_a_url_is_not_free():
    assert media.audio_ms(Media("audio", 160_000, b"\x1aE\xdf\xa3")) == 10_000
    assert media.audio_ms(Media("audio")) == 30_000


@pytest.mark.parametrize("name", ["tone.flac", "tone.m4a", "variable.mp3"])
def test_a_header_that_claims_two_seconds_for_a_huge_file_is_not_believed(name):
    assert media.audio_ms(Media("audio", 16_000_000, SAMPLES[name])) == 1_000_000


@given(st.sampled_from(sorted(SAMPLES)), st.integers(0, 120), st.binary(max_size=12), st.integers(0, 700))
def test_a_damaged_header_still_has_a_cost(name, offset, damage, length):
    data = SAMPLES[name]
    head = (data[:offset] + damage + data[offset + len(damage) :])[:length]

    assert 1 <= media.tokens(Media("image", len(data), head), Model()) <= media.MAX_IMAGE_TOKENS
    assert 1 <= media.audio_ms(Media("audio", len(data), head)) <= len(data) * 10
