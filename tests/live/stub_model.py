"""Real llama.cpp with any chat template, and a model that writes whatever it is told to.

The model is a GPT-2 whose one layer does nothing, so the token that it predicts depends on the position alone.
llama.cpp maps the file into memory, so a new answer is scripted by rewriting the position embeddings in place.
Templating, tokenizing, parsing and counting are all the server's own.
"""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from tokenizers import AddedToken, Tokenizer

from tests.live import provision
from tests.live.families import Family
from tests.live.servers import CONTEXT, LlamaCpp
from tests.support.smol import smol_folder

WIDTH = 32
VOCABULARY = 16_384  # the time to load and to generate grows with it
POSITIONS = 2 * CONTEXT


class StubModel:
    """Its folder is also the model's tokenizer, for a config to name."""

    def __init__(self, folder: Path, family: Family) -> None:
        template = (provision.llama_cpp_models() / family.template).read_text()
        self._tokenizer = _write_tokenizer(folder, family, template)
        codes = np.random.default_rng(0).standard_normal((self._tokenizer.get_vocab_size(), WIDTH), np.float32)
        codes -= codes.mean(axis=1, keepdims=True)
        self._codes = codes / codes.std(axis=1, keepdims=True)
        self._end = self._tokenizer.token_to_id(family.ends[0])
        self.file = folder / "stub.gguf"
        _write_model(self.file, family, template, self._tokenizer, self._codes)

    def script(self, prompt_tokens: int, answer: str) -> int:
        """Sets what follows a prompt of this length, and returns its tokens. Elsewhere the model ends its turn."""
        ids = self._tokenizer.encode(answer, add_special_tokens=False).ids
        predicted = np.full(POSITIONS, self._end)
        predicted[prompt_tokens - 1 :][: len(ids)] = ids
        with self.file.open("r+b") as file:
            file.seek(-POSITIONS * WIDTH * 4, 2)  # the position embeddings end the file
            file.write((self._codes[predicted] * 1000).tobytes())
        return len(ids)


class ScriptedLlamaCpp(LlamaCpp):
    def __init__(self, folder: Path, family: Family) -> None:
        model = StubModel(folder, family)
        self.script = model.script
        sizes = ["--ctx-size", POSITIONS, "--cache-ram", 0]
        super().__init__(folder, "--model", model.file, "--alias", family.name, "--temp", 0, *sizes, slots=1)


@cache
def _short_vocabulary() -> str:
    whole = json.loads((smol_folder() / "tokenizer.json").read_text())
    model = whole["model"]
    model["vocab"] = {token: number for token, number in model["vocab"].items() if number < VOCABULARY}
    model["merges"] = [merge for merge in model["merges"] if "".join(merge).replace(" ", "") in model["vocab"]]
    return json.dumps(whole)


def _write_tokenizer(folder: Path, family: Family, template: str) -> Tokenizer:
    """The start of SmolLM2's vocabulary, with the family's markers as single tokens."""
    tokenizer = Tokenizer.from_str(_short_vocabulary())
    markers = [*family.ends, *family.markers.split(), family.begin]
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": family.begin, "eos_token": family.ends[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def _write_model(path: Path, family: Family, template: str, tokenizer: Tokenizer, codes: np.ndarray) -> None:
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(1)
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-5)

    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
    types = [gguf.TokenType.USER_DEFINED if n in added else gguf.TokenType.NORMAL for n in range(len(vocabulary))]
    for end in family.ends:
        types[vocabulary[end]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(vocabulary[family.begin])
    writer.add_eos_token_id(vocabulary[family.ends[0]])
    writer.add_eot_token_id(vocabulary[family.ends[-1]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)

    writer.add_tensor("token_embd.weight", codes)  # also the output's weights
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(WIDTH, np.float32))
        writer.add_tensor(f"{norm}.bias", np.zeros(WIDTH, np.float32))
    for name, rows in {"attn_qkv": 3 * WIDTH, "attn_output": WIDTH, "ffn_up": WIDTH, "ffn_down": WIDTH}.items():
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((rows, WIDTH), np.float32))
        writer.add_tensor(f"blk.0.{name}.bias", np.zeros(rows, np.float32))
    writer.add_tensor("position_embd.weight", np.zeros((POSITIONS, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
