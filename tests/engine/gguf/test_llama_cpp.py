"""Against llama.cpp's own programs: its logits, its quantiser, its splitter and its tokenizer."""

import json
import shutil
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.gguf.file import GgufFile
from paceline_engine.loading.gguf.tokenizer import PRE_TOKENIZERS, read_tokenizer
from tests.engine.gguf import vocabularies
from tests.engine.gguf.logits import UNROUNDED, all_logits, tolerance_of
from tests.engine.gguf.models import MODELS
from tests.engine.gguf.vocabularies import SAMPLE, UNSEEN
from tests.engine.gguf.writing import write_gguf
from tests.engine.running import assert_close, assert_same_bits, load, small_settings

pytestmark = pytest.mark.slow

_PROMPT = " one two, three: The quick brown fox jumps over 13 lazy dogs."
# A file cannot say that gpt-oss does not truncate YaRN's range. Paceline follows the published model.
_AS_LLAMA_CPP = {"gpt-oss": {"rope_parameters": {"truncate": True}}}
_QUANTS = ["Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "Q4_0", "IQ4_NL", "IQ4_XS"]


def llama(program, *arguments):
    tools = Path(__file__).parents[3] / ".tools/llama.cpp/bin"
    if not (path := shutil.which(f"llama-{program}") or shutil.which(f"llama-{program}", path=tools)):
        pytest.skip("llama.cpp is not installed")
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def theirs(path, folder):
    """llama.cpp's tokens for the prompt, and its logits after each."""
    options = ["-c", 256, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off"]
    llama("results", "-m", path, "-p", _PROMPT, "-o", results := folder / "results.gguf", *options)
    found = {each.name: np.array(each.data) for each in GGUFReader(results).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)


def assert_gives(path, family, tokens, expected, backend=None):
    runner = load(path, backend, hf_overrides=_AS_LLAMA_CPP.get(family), **UNROUNDED)
    # llama.cpp looks GELU up in a table of fp16 values.
    tolerance = 1e-2 if "gemma" in family else tolerance_of(runner, family)
    assert_close(all_logits(runner, tokens), expected[:, : runner.vocabulary_size], tolerance)


@pytest.mark.parametrize("family", MODELS)
def test_every_family_gives_the_logits_of_llama_cpp(converted, tmp_path, family):
    path = converted(family, "F32").path
    tokens, expected = theirs(path, tmp_path)
    assert Checkpoint(path, small_settings()).tokenizer.encode(_PROMPT) == tokens
    assert_gives(path, family, tokens, expected)


@pytest.mark.parametrize(
    ("family", "quant"),
    [*(("llama3", quant) for quant in _QUANTS), ("gpt-oss", "MXFP4_MOE")]
    + [(family, "Q4_K_M") for family in MODELS if family not in ("llama3", "gemma4")]
    + [("gemma4", "Q4_0")],  # some of its rows are too short for K blocks
)
def test_files_from_llama_quantize(converted, tmp_path, family, quant):
    """llama.cpp rounds activations, so it is exact only on the same weights widened again."""
    path, widened = tmp_path / "quantised.gguf", tmp_path / "widened.gguf"
    llama("quantize", converted(family, "F32").path, path, quant, 1)
    llama("quantize", "--allow-requantize", path, widened, "F32", 1)
    tokens, exact = theirs(widened, tmp_path)
    for backend in (None, "reference"):
        assert_gives(path, family, tokens, exact, backend)


def test_parts_from_llama_gguf_split(converted, tmp_path):
    whole = converted().path
    llama("gguf-split", "--split-max-tensors", 12, "--no-tensor-first-split", whole, tmp_path / "part")
    first = min(tmp_path.glob("part-*.gguf"))
    assert_same_bits(all_logits(load(first)), all_logits(load(whole)))


@pytest.mark.parametrize("kind", [*PRE_TOKENIZERS, "sentencepiece", "gemma", "gemma4"])
def test_text_is_split_as_llama_cpp_splits_it(tmp_path, kind):
    if kind in PRE_TOKENIZERS:
        metadata = vocabularies.byte_level(kind)
    elif kind == "gemma4":
        metadata = vocabularies.gemma4()
    else:
        metadata = vocabularies.sentencepiece(like_gemma=kind == "gemma")[1]
    path = Path(write_gguf(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | metadata, {}))
    text = f"{SAMPLE}<s>{UNSEEN}<think>a<start_of_turn> b"
    if kind in (
        "tekken",
        "gpt-4o",
    ):  # unlike the original tokenizers, llama.cpp ends a word at a combining mark
        text = "".join(each for each in text if not unicodedata.category(each).startswith("M"))
    (tmp_path / "text").write_bytes(text.encode())
    printed = llama("tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
    assert read_tokenizer(GgufFile([path])).encode(text) == json.loads(printed)
