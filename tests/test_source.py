import pytest

from dropgate import InputError
from dropgate.checkpoint.metadata import resolve
from dropgate.checkpoint.source import parse_model_ref


@pytest.mark.parametrize(
    ("typed", "name", "revision"),
    [
        ("org/name", "org/name", None),
        (" org/Name-1.5B/ ", "org/Name-1.5B", None),
        ("org/name@v2", "org/name", "v2"),
        ("org/name@refs/pr/3", "org/name", "refs/pr/3"),
        ("https://huggingface.co/org/name", "org/name", None),
        ("huggingface.co/org/name?library=vllm", "org/name", None),
        ("https://hf.co/org/name/tree/dev", "org/name", "dev"),
        ("https://huggingface.co/org/name/blob/abc123/config.json", "org/name", "abc123"),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F3", "org/name", "refs/pr/3"),
        ("https://huggingface.co/org/name/discussions/4", "org/name", None),
    ],
)
def test_models_are_named_in_many_ways(typed, name, revision):
    reference = parse_model_ref(typed)
    assert (reference.name, reference.revision, reference.is_folder) == (name, revision, False)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "names no model"),
        ("gpt2", "names no model"),
        ("./nowhere", "no folder"),
        ("/no/such/place", "no folder"),
        ("a" * 5000, "names no model"),
        ("https://example.org/org/name", "not a model's page"),
        ("https://huggingface.co/datasets/org/name", "not a model's page"),
    ],
)
def test_other_names_are_refused(typed, message):
    with pytest.raises(InputError, match=message):
        parse_model_ref(typed)


def test_a_file_or_a_parent_points_to_the_folder(tiny):
    with pytest.raises(InputError, match="Name the checkpoint's folder"):
        parse_model_ref(str(tiny.folder / "config.json"))
    with pytest.raises(InputError, match=f"Did you mean {tiny}"):
        resolve(parse_model_ref(str(tiny.folder.parent)))


def test_only_what_vllm_needs_is_part_of_the_checkpoint(tiny):
    for name in (
        "README.md",
        "pytorch_model.bin",
        "onnx/config.json",
        "trainer_state.json",
        "consolidated.safetensors",
    ):
        tiny.write(name, "{}")
    needed = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
    assert set(tiny.read().files) == needed
