"""The GGUF format of llama.cpp: model.gguf, and a small file for each code."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, Keys, LlamaFileType

from freetf.export.decoder import Decoder, Report
from freetf.export.gguf.check import Written, check, check_miniature
from freetf.export.gguf.commands import describe_commands
from freetf.export.gguf.files import write_file
from freetf.export.gguf.layout import MODEL, Layout, code_file, lay_out
from freetf.export.gguf.miniature import miniature
from freetf.export.gguf.network import add_settings
from freetf.export.gguf.vocabulary import Vocabulary, read_vocabulary


def write(decoder: Decoder, folder: Path, target: Path, code: int | None, dtype: str) -> Report:
    """Writes one `code`, or all, into `folder` and checks them there. `target` will be the folder's name."""
    written = _write_files(decoder, folder, code, dtype)
    # The room for rounding would hide a weak code in a wrong block, or RoPE that llama.cpp misreads.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        small = miniature(decoder.stored_config, Path(scratch))
        check_miniature(_write_files(small, Path(scratch), code, "f32"))
    checked = check(written)

    chats, vocabulary = decoder.config.chat_template is not None, written.vocabulary
    commands = partial(describe_commands, written.layout, dtype, chats, vocabulary.text_start)
    usage = "\n".join(["With llama.cpp, in this folder:", "", "```bash", *commands(Path()), "```"])
    return Report(
        "\n\n".join([usage, *vocabulary.notes]), [*checked, *vocabulary.notes, "", *commands(target)]
    )


def _write_files(decoder: Decoder, folder: Path, code: int | None, dtype: str) -> Written:
    vocabulary = read_vocabulary(decoder)
    layout = lay_out(decoder, code, len(vocabulary.tokens))
    describe = partial(_describe_model, layout, vocabulary, dtype)
    model = write_file(folder / MODEL, layout.arch, describe, layout.tensors, dtype)
    arch = layout.arch if layout.kind == "adapter" else "controlvector"
    codes = {
        k: write_file(folder / code_file(k), arch, partial(_describe_code, layout), tensors)
        for k, tensors in layout.files.items()
    }
    return Written(decoder, replace(layout, tensors=model, files=codes), vocabulary, folder, dtype)


def _describe_model(layout: Layout, vocabulary: Vocabulary, dtype: str, writer: GGUFWriter) -> None:
    writer.add_type(GGUFType.MODEL)
    writer.add_file_type(LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    add_settings(writer, layout.config)
    vocabulary.add_to(writer)


def _describe_code(layout: Layout, writer: GGUFWriter) -> None:
    if layout.kind == "adapter":
        writer.add_type(GGUFType.ADAPTER)
        writer.add_string(Keys.Adapter.TYPE, "lora")
        writer.add_float32(Keys.Adapter.LORA_ALPHA, 0.0)  # so the scale does not depend on the rank
    else:
        writer.add_string("controlvector.model_hint", layout.arch)
