# ruff: noqa: F811
import pytest

pytest.importorskip("peft")

from tests.pretrained.conftest import files, images, language, models, text  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")
STEPS = "train.steps=24", "train.eval_every=8"


def test_texts_of_many_lengths_are_replayed(twins, text):
    twins(*text, *STEPS, "train.batch_size=2", "model.lora.dropout=0.1")


@pytest.mark.parametrize(
    "words",
    [
        ("model.hub={models}/gpt2",),
        ("model.hub={models}/llama", "data.path={files}/pairs.jsonl", "train.accumulate=2"),
        ("model.hub={models}/llama", "model.gradient_checkpointing=true"),
    ],
    ids=["text", "chats", "checkpointing"],
)
def test_a_language_model_is_replayed(twins, language, models, files, words):
    words = [word.format(models=models, files=files) for word in words]
    twins(*language, *words, "train.steps=8", "train.eval_every=4")


def test_an_image_model_is_replayed(twins, images):
    twins(*images)


def test_trials_that_share_a_base_are_as_alone(as_alone, text):
    as_alone(*text, *STEPS, "model.lora.rank=2,4", "model.lora.dropout=0.1")
