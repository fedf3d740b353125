import json
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import freetf
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.weights import tensors as tensor_file
from freetf.weights.checkpoint import read_manifest
from freetf.weights.tensors import LazyTensor, in_memory
from tests.tiny import tiny_model


def test_the_library_reads_back_any_tensors_and_each_is_aligned(tmp_path):
    tensors = {
        "a flag": torch.tensor([True, False, True]),
        "b é": torch.randn(3).bfloat16(),
        "c": torch.tensor(2.5),
        "d": torch.arange(6).view(2, 3).T,
        "e": torch.zeros(0, 4),
    }
    tensor_file.write(path := tmp_path / "file", in_memory(tensors))
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    assert all((length + header[name]["data_offsets"][0]) % x.itemsize == 0 for name, x in tensors.items())


def test_stored_checksums_keep_their_meaning(tmp_path):
    """Those of "123456789", which is CRC-32's check value, and of a manifest's state."""
    digits = torch.tensor(list(b"123456789"), dtype=torch.uint8)
    save_file({"digits": digits}, tmp_path / "file", {"freetf_crc32": "cbf43926"})
    assert tensor_file.verify(tmp_path / "file")
    manifest = {"format_version": 1, "state": {"tokens": 2, "step": 1}, "state_crc32": 3307990904}
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    assert read_manifest(tmp_path) == manifest


def test_tensors_are_let_go_as_they_are_written(tmp_path):
    made, held = [], []

    def read():
        held.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(tensor := torch.ones(4)))
        return tensor

    tensor_file.write(tmp_path / "file", {str(index): LazyTensor((4,), read) for index in range(9)})
    assert len(held) == 9 and max(held) <= 1


def test_no_flipped_bit_changes_the_weights_unnoticed(tmp_path):
    tensors = {"a": torch.randn(2, 2), "b": torch.randn(2, 2)}
    tensor_file.write(path := tmp_path / "file", in_memory(tensors))
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 4]) + whole[index + 1 :])
        try:
            tensor_file.verify(path)
        except UserError:
            continue
        found = load_file(path)  # another name fails to fit the model
        assert found.keys() != tensors.keys() or all(torch.equal(found[k], tensors[k]) for k in tensors)


def test_edited_weights_open_once_the_checksum_is_left_out(tmp_path, caplog):
    freetf.save(tiny_model(vocab_size=257), byte_tokenizer(), tmp_path)
    path = tmp_path / "model.safetensors"
    edited = {name: torch.zeros_like(weight) for name, weight in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(edited, path, metadata)
    with pytest.raises(UserError, match=f"damaged.* without the metadata key {tensor_file.CHECKSUM}"):
        freetf.load(tmp_path)
    save_file(edited, path)
    torch.testing.assert_close(freetf.load(tmp_path)[0].state_dict(), edited)
    assert not caplog.text

    edited[name := max(edited)].view(-1)[0] = torch.nan
    save_file(edited, path)
    freetf.load(tmp_path)
    assert f"{name} in {path} is not finite" in caplog.text
