"""Finds a model's files, in Hugging Face's layout, and reads the architecture from them."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, blocks_for
from tercet.model_repo.backends.llm.request import DEFAULT_POOL_BYTES, Sizes
from tercet.model_repo.ipc.problems import LoadError, Problem

T = TypeVar("T")
_Size = Annotated[int, msgspec.Meta(ge=1)]

_FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_ROPE_TYPES = ("default", "linear", "llama3")
_WEIGHTS_INDEX = "model.safetensors.index.json"
_FILES = [
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("model.safetensors", "model-*.safetensors", _WEIGHTS_INDEX),
]
_SAMPLED_BYTES = 1 << 20


class Rope(msgspec.Struct):
    rope_type: str = ""
    type: str = "default"  # This is the older name of the field above.
    rope_theta: float | None = None
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: int = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Architecture(msgspec.Struct):
    """The fields of `config.json` that shape the network."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # Since transformers 5, this replaces the two above.
    sliding_window: _Size | None = None
    use_sliding_window: bool = False
    model_type: str = "llama"
    is_int8: bool = False  # `Checkpoint` sets this, whatever the file says.

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.model_type == "mistral" else None

    @property
    def kv_type(self) -> np.dtype[Any]:
        return np.dtype(np.float16 if self.is_int8 else np.float32)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.num_hidden_layers * 2 * self.kv_heads * self.head_size * self.kv_type.itemsize

    def pool_blocks(self, sizes: Sizes) -> int:
        return blocks_for(sizes.kv_cache_tokens or DEFAULT_POOL_BYTES // self.kv_bytes_per_token)

    def longest(self, sizes: Sizes) -> int:
        """Return the most tokens that a prompt and its output may have together."""
        return min(self.max_position_embeddings, self.pool_blocks(sizes) * BLOCK_TOKENS)


class _Kind(msgspec.Struct):
    architectures: list[str] | None = None
    quantization_config: Any = None


class _EosTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    def __init__(self, model: str, base: Path = Path(), quantization: str = "none") -> None:
        """Open a folder, relative to `base`, or else download from the Hub. Raises `LoadError`."""
        folder = base / os.path.expanduser(model)  # noqa: PTH111 (`Path`'s can raise)
        if not folder.is_dir():
            if folder.exists() or model.startswith((".", "/", "~")):
                hint = "give the folder that holds config.json and the safetensors files"
                raise LoadError(Problem("this is not a folder", hint, model))
            # The config comes first, so that no weights are fetched for a model that cannot run.
            _read_architecture(_download(model, ["config.json"]))
            folder = _download(model, _FILES)
        self.folder = folder.absolute()
        self.architecture = _read_architecture(self.folder)
        self.architecture.is_int8 = quantization == "int8"
        self.weight_files = _weight_files(self.folder)
        self.end_tokens: set[int] = set()
        for file in (self.folder / "config.json", self.folder / "generation_config.json"):
            ends = read_json(file, _EosTokens).eos_token_id if file.exists() else None
            self.end_tokens.update([ends] if isinstance(ends, int) else ends or ())

    def fingerprint(self) -> str:
        """Hash the architecture, the quantization and a sample of the weights."""
        digest = hashlib.sha256(msgspec.json.encode(self.architecture))
        for path in self.weight_files:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()[:16]


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise LoadError(Problem(f"cannot read the file: {reason}", file=str(file))) from None


def read_json(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(file), type=kind)
    except msgspec.DecodeError as error:
        raise LoadError(Problem(str(error), file=str(file))) from None


def _read_architecture(folder: Path) -> Architecture:
    file = folder / "config.json"

    def unsupported(what: str, hint: str = "") -> LoadError:
        return LoadError(Problem(f"{what} is not supported", hint, str(file)))

    kind = read_json(file, _Kind)
    name, *_ = kind.architectures or ["(none is given)"]
    if name not in _FAMILY:
        raise unsupported(f"architecture {name}", f"these are: {', '.join(_FAMILY)}")
    if kind.quantization_config:
        raise unsupported("quantization_config", "use the model's unquantized weights")
    found = read_json(file, Architecture)
    if found.hidden_act != "silu":
        raise unsupported(f"hidden_act '{found.hidden_act}'")
    if found.rope.kind not in _ROPE_TYPES:
        raise unsupported(f"rope_type '{found.rope.kind}'", f"these are: {', '.join(_ROPE_TYPES)}")
    if found.use_sliding_window:
        raise unsupported("use_sliding_window")
    return found


def _weight_files(folder: Path) -> list[Path]:
    names = {"model.safetensors"}
    if (folder / _WEIGHTS_INDEX).exists():
        names = set(read_json(folder / _WEIGHTS_INDEX, _Index).weight_map.values())
    files = sorted(folder / name for name in names)
    for file in files:
        if not file.is_file():
            hint = "the weights must be in the safetensors format"
            raise LoadError(Problem("the file does not exist", hint, str(file)))
    return files


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Its errors share no base class.
        message = f"'{name}' is not a folder, and cannot be fetched from Hugging Face: {error}"
        hint = "check the name and the network; after one download, HF_HUB_OFFLINE=1 needs none"
        raise LoadError(Problem(message, hint)) from None
