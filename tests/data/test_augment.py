import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.augment import Augment
from tests.data.reading import CPU, load, refusal, whole


def one_image(image, augment, draw, fill):
    flip, *shifts, hole_y, hole_x = draw
    (height, width, _), crop, side = image.shape, augment.crop, augment.cutout
    top, left = (int(shift * (2 * crop + 1)) for shift in shifts)
    padded = np.pad(image, [(crop, crop), (crop, crop), (0, 0)], "reflect")
    image = padded[top : top + height, left : left + width]
    if augment.flip and flip < 0.5:
        image = image[:, ::-1]
    top, left = int(hole_y * (height - side + 1)), int(hole_x * (width - side + 1))
    image[top : top + side, left : left + side] = fill
    return image


@given(st.data(), st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]), st.booleans())
def test_a_batch_is_augmented_as_each_image_alone_would_be(data, height, width, channels, flip):
    sizes = st.integers(0, min(height, width) - 1)
    augment = Augment(flip=flip, crop=data.draw(sizes), cutout=data.draw(sizes))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    images = torch.randint(256, (6, height, width, channels), generator=generator).byte()
    before, indices = images.clone(), torch.tensor([4, 0, 4, 5, 2])
    draws, fill = augment.draw(indices, generator, None), torch.arange(channels).byte()
    draws[0], draws[1] = 0, 1 - 2**-24
    batch = augment.gather(images, indices, draws, fill)
    for found, index, draw in zip(batch, indices, draws.numpy(), strict=True):
        expected = one_image(images[index].numpy(), augment, draw, fill.numpy())
        np.testing.assert_array_equal(found, expected)
    assert images.equal(before)


def test_only_training_batches_are_augmented_and_the_batch_size_does_not_matter():
    plain, augmented = load("digits"), load("digits", augment={"crop": 1, "cutout": 2})

    def epoch(dataset, size):
        return torch.cat([batch.inputs for batch in dataset.train.train_batches(size, 7, CPU)])

    assert epoch(augmented, 16).equal(epoch(augmented, 500))
    assert not epoch(augmented, 16).equal(epoch(plain, 16))
    assert whole(augmented.train).inputs.equal(whole(plain.train).inputs)


@pytest.mark.parametrize("key", ["crop", "cutout"])
def test_more_than_the_image_is_refused(key):
    assert f"data.augment.{key}: 8 is too large" in refusal("digits", augment={key: 8})
