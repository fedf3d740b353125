"""The GGUF format of llama.cpp: model.gguf, and a small file for each code."""

from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, Keys, LlamaFileType

from freetf.export.decoder import Decoder, Report
from freetf.export.gguf.check import check
from freetf.export.gguf.commands import describe_commands
from freetf.export.gguf.files import write_file
from freetf.export.gguf.layout import MODEL, Layout, code_file, lay_out
from freetf.export.gguf.network import add_settings
from freetf.export.gguf.vocabulary import Vocabulary, read_vocabulary


def write(decoder: Decoder, folder: Path, target: Path, code: int | None, dtype: str) -> Report:
    """Writes one `code`, or all, into `folder` and checks them there. `target` will be the folder's name."""
    vocabulary = read_vocabulary(decoder)
    layout = lay_out(decoder, code, len(vocabulary.tokens))
    write_file(
        folder / MODEL,
        layout.arch,
        partial(_describe_model, layout, vocabulary, dtype),
        layout.tensors,
        dtype,
    )
    for number, tensors in layout.files.items():
        arch = layout.arch if layout.kind == "adapter" else "controlvector"
        write_file(folder / code_file(number), arch, partial(_describe_code, layout), tensors)
    checked = check(decoder, layout, vocabulary, folder, dtype)

    chats = decoder.config.chat_template is not None
    commands = partial(describe_commands, layout, dtype, chats, vocabulary.text_start)
    usage = "\n".join(["With llama.cpp, in this folder:", "", "```bash", *commands(Path()), "```"])
    return Report(
        "\n\n".join([usage, *vocabulary.notes]), [*checked, *vocabulary.notes, "", *commands(target)]
    )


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
