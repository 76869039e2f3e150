"""LoRA adapters in peft's format, as a checkpoint."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knover.checkpoint.base import TABLES, Array, Checkpoint, Reference, digest_of
from knover.checkpoint.families.encoder import Encoder, label_entries, label_names, unnamed_labels
from knover.checkpoint.families.family import HubTensor, Json
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.checkpoint.hugging_face.hub import HubModel
from knover.checkpoint.hugging_face.tensor_files import StoredTensor, list_tensors, placeholder
from knover.common.errors import UserError, some_of
from knover.common.reading import read_json_object
from knover.config.hub_config import HubConfig
from knover.data.tokenizers.tokenizer_json import find_vocabulary

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
MERGE_IN_PEFT = "Merge the adapters in peft (merge_and_unload), and use the saved model."

_ADAPTER_TENSOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<matrix>[AB])(\.weight)?")
# The matrices that our adapters can be on. The group is the name in lora_target_modules.
_ADAPTABLE = re.compile(
    r"transformer\.layers\..*\.(query|key|value|output|gate|up|down|query_down|kv_down|kv_up)\.weight"
)
_TOKEN_TABLE, _OUTPUT_LAYER = TABLES["vocab_size"], "lm_head.weight"
# The other ways to initialise adapters also change the base.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
# Settings that are not needed once the adapters are trained, or that the stored tensors reveal.
_HARMLESS_KEYS = """task_type auto_mapping peft_version inference_mode base_model_name_or_path revision target_modules
    exclude_modules layers_to_transform layers_pattern modules_to_save fan_in_fan_out bias rank_pattern megatron_config
    megatron_core eva_config qalora_group_size runtime_config""".split()  # noqa: SIM905


class _Adapter(NamedTuple):
    """peft's pair of matrices for one module."""

    lora_a: StoredTensor
    lora_b: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.lora_a.shape[0]

    def read(self, tensor: HubTensor) -> tuple[Array, Array]:
        """[inputs, rank] and, with the scale in it, [rank, outputs], for one of the weights that the module holds."""
        lora_a = self.lora_a.read().astype(np.float32).T
        lora_b = self.lora_b.read().astype(np.float32).T * np.float32(self.scale)
        return lora_a, lora_b[:, tensor.outputs or slice(None)]


def peft_base(path: Path) -> str:
    """The base that an adapter names, as a value of init_params."""
    content = read_json_object(path / PEFT_CONFIG)
    name, revision = content.get("base_model_name_or_path"), content.get("revision")
    if not name:
        raise UserError(f"{path / PEFT_CONFIG} does not name its base model. Set lora_base.")
    return f"{name}@{revision}" if revision and not Path(name).exists() else str(name)


class PeftFolder(Checkpoint):
    """What the folder adds to its base, or replaces in it.

    Our adapters all have one rank and one scale, and are on the same matrices in every layer. peft's need not be, so
    a smaller or missing adapter is filled up with zeros, and its own scale goes into its second matrix.
    """

    def __init__(self, path: Path, base: HuggingFaceFolder, hub: HubModel | None = None) -> None:
        self.path = path
        self._hub = hub
        self._base = base
        self._own_config = read_json_object(path / "config.json") if (path / "config.json").is_file() else {}
        settings = self._read_settings()
        adapters, replaced = self._read_tensors(settings)
        hub_config = self._with_head(base.hub_config, replaced)
        tensors = base.family.tensors(base.config, hub_config)
        if base.is_tied:
            tensors[_OUTPUT_LAYER] = HubTensor(_OUTPUT_LAYER, is_transposed=True)
        known = {tensor.name for tensor in tensors.values()}
        if unknown := [name for name in (*adapters, *replaced) if name not in known]:
            raise UserError(f"{self} has tensors for {some_of(unknown, 4)}, which {base} lacks. Check lora_base.")

        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Array]] = {}
        adaptable = {
            name: match[1] for name in tensors if name in base.shapes and (match := _ADAPTABLE.fullmatch(name))
        }
        targets = dict.fromkeys(target for name, target in adaptable.items() if tensors[name].name in adapters)
        if not targets:
            raise UserError(f"{self} has no adapters on the model's layers. {MERGE_IN_PEFT}")
        rank = max(adapter.rank for adapter in adapters.values())
        self._scale = _scale(settings["alpha"], settings["r"], settings["use_rslora"])
        for name, tensor in tensors.items():
            adapter = adapters.get(tensor.name)
            if adapter and name in base.shapes:
                self._check_shape(name, tensor, adapter)
            if adaptable.get(name) in targets:
                self._add_adapter(name, tensor, adapter, rank)
                adapter = None
            if adapter or tensor.name in replaced:
                self._add_whole_weight(name, tensor, replaced.get(tensor.name), adapter)
        if base.is_tied:
            self._check_tie(settings["ensure_weight_tying"])

        inherited = {name: value for name, value in base.options.items() if name not in ("num_classes", "label_names")}
        self.options = {
            **inherited,
            **base.family.model_options(hub_config),
            "config_path": self._config_path(),
            "vocab_path": str(find_vocabulary(path) or base.options["vocab_path"]),
            "lora_rank": rank,
            "lora_alpha": self._scale * rank,
            "lora_dropout": settings["dropout"],
            "lora_target_modules": ",".join(targets),
        }

    def __str__(self) -> str:
        return self._hub.repository if self._hub else str(self.path)

    def weight(self, name: str) -> Array:
        return np.ascontiguousarray(self._readers[name](), np.float32)

    def reference(self) -> Reference:
        return Reference(str(self.path.resolve()), digest_of([self.path / PEFT_CONFIG, self.path / PEFT_WEIGHTS]))

    def _read_settings(self) -> Json:
        path = self.path / PEFT_CONFIG
        config = HubConfig(read_json_object(path))
        config.ignore(*_HARMLESS_KEYS)
        config.expect(peft_type="LORA")
        if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            config.refuse("init_lora_weights", config.get("init_lora_weights"))
        try:
            settings = {
                "r": int(config.get("r", 8)),
                "alpha": float(config.get("lora_alpha", 8)),
                "alpha_pattern": {
                    re.compile(rf"(.*\.)?({pattern})"): float(alpha)
                    for pattern, alpha in config.get("alpha_pattern", {}).items()
                },
                "dropout": float(config.get("lora_dropout", 0)),
                "use_rslora": config.get("use_rslora"),
                "ensure_weight_tying": config.get("ensure_weight_tying"),
            }
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise UserError(f"{path} has a setting of the wrong kind ({error}). Save the adapters again.") from None
        if not (settings["r"] > 0 and settings["alpha"] > 0):
            raise UserError(f"{path}: r and lora_alpha must be above 0. Save the adapters again.")
        for key in config.unread_keys():  # every variant of LoRA, such as use_dora, is off by default
            if config.get(key):
                config.refuse(key, config.get(key))
        if config.problems:
            raise UserError(*(f"{path}: {problem}. {MERGE_IN_PEFT}" for problem in config.problems))
        return settings

    def _read_tensors(self, settings: Json) -> tuple[dict[str, _Adapter], dict[str, StoredTensor]]:
        """The adapters, and the tensors that are stored whole. Both by the name of the base's tensor."""
        if not (self.path / PEFT_WEIGHTS).is_file():
            raise UserError(
                f"{self} lacks {PEFT_WEIGHTS}. Only safetensors are read, since other formats are pickles: "
                "load the adapters in peft and save_pretrained them."
            )
        pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        replaced = {}
        for stored in list_tensors([self.path / PEFT_WEIGHTS]):
            name = stored.key.removeprefix(PEFT_PREFIX)
            if match := _ADAPTER_TENSOR.fullmatch(name):
                pairs[match["module"]][match["matrix"]] = stored
            else:
                replaced[name.removeprefix(self._base.family.body_prefix).replace(".base_layer.", ".")] = stored

        adapters = {}
        for module, pair in pairs.items():
            if len(pair) < 2 or any(len(stored.shape) != 2 for stored in pair.values()):
                raise UserError(f"{self} does not have a pair of matrices for {module}. Save the adapters again.")
            alphas = [alpha for pattern, alpha in settings["alpha_pattern"].items() if pattern.fullmatch(module)]
            scale = _scale(alphas[0] if alphas else settings["alpha"], pair["A"].shape[0], settings["use_rslora"])
            name = module.removeprefix(self._base.family.body_prefix) + ".weight"
            adapters[name] = _Adapter(pair["A"], pair["B"], scale)
        return adapters, replaced

    def _with_head(self, hub_config: Json, replaced: Mapping[str, StoredTensor]) -> Json:
        """The base's config, with the labels of the classifier that the folder holds, if it holds one."""
        family = self._base.family
        if not isinstance(family, Encoder) or f"{family.classifier}.weight" not in replaced:
            return hub_config
        num_labels = replaced[f"{family.classifier}.weight"].shape[0]
        # peft keeps no names of labels. export_peft, like some trainers, leaves them in a config.json.
        known = [names for names in map(label_names, (self._own_config, hub_config)) if len(names) == num_labels]
        head = {"architectures": [family.class_name()], "problem_type": None}
        return hub_config | head | label_entries(known[0] if known else unnamed_labels(num_labels))

    def _check_shape(self, name: str, tensor: HubTensor, adapter: _Adapter) -> None:
        outputs = len(range(adapter.lora_b.shape[0])[tensor.outputs or slice(None)])
        if (adapter.lora_a.shape[1], outputs) != self._base.shapes[name] or adapter.lora_b.shape[1] != adapter.rank:
            raise UserError(f"In {self}, the adapter of {tensor.name} does not fit {self._base}. Check lora_base.")

    def _add_adapter(self, name: str, tensor: HubTensor, adapter: _Adapter | None, rank: int) -> None:
        inputs, outputs = self._base.shapes[name]

        def read(matrix: str) -> Array:
            lora_a, lora_b = np.zeros((inputs, rank), np.float32), np.zeros((rank, outputs), np.float32)
            if adapter:
                lora_a[:, : adapter.rank], lora_b[: adapter.rank] = adapter.read(tensor)
            return lora_a if matrix == "lora_a" else lora_b / np.float32(self._scale)

        for matrix, shape in (("lora_a", (inputs, rank)), ("lora_b", (rank, outputs))):
            self.shapes[name.removesuffix("weight") + matrix] = shape
            self._readers[name.removesuffix("weight") + matrix] = partial(read, matrix)

    def _add_whole_weight(
        self, name: str, tensor: HubTensor, stored: StoredTensor | None, adapter: _Adapter | None
    ) -> None:
        """A weight that the folder replaces, or one outside the layers, whose adapter is merged into it."""
        in_base = _TOKEN_TABLE if name == _OUTPUT_LAYER and self._base.is_tied else name
        if not stored and (in_base != name or name not in self._base.shapes):
            raise UserError(f"{self} adapts {tensor.name}, which {self._base} lacks or ties. {MERGE_IN_PEFT}")

        def read() -> Array:
            values = tensor.from_hub(stored.read().astype(np.float32)) if stored else self._base.weight(name)
            if adapter:
                lora_a, lora_b = adapter.read(tensor)
                values = values + lora_a @ lora_b
            return values

        self.shapes[name] = tensor.from_hub(placeholder(stored.shape)).shape if stored else self._base.shapes[name]
        self._readers[name] = read

    def _config_path(self) -> str:
        """The base's config, unless tokens were added. Then the folder needs its own, with the larger vocab_size."""
        num_tokens = self.shapes.get(_TOKEN_TABLE, self._base.shapes[_TOKEN_TABLE])[0]
        if num_tokens == self._base.config.vocab_size:
            return str(self._base.options["config_path"])
        if self._own_config.get("vocab_size") != num_tokens or "quantization_config" in self._own_config:
            raise UserError(
                f"{self} has {num_tokens} tokens, and {self._base} has {self._base.config.vocab_size}. Copy the "
                f"base's config.json into the adapters' folder, and set vocab_size in it to {num_tokens}."
            )
        return str(self.path / "config.json")

    def _check_tie(self, keeps_tie: Any) -> None:
        """peft trains a tied output layer and its token table apart, unless it is told not to."""
        if _TOKEN_TABLE not in self.shapes and _OUTPUT_LAYER not in self.shapes:
            return
        original = partial(self._base.weight, _TOKEN_TABLE)
        table = self._readers.get(_TOKEN_TABLE, original)()
        if _OUTPUT_LAYER in self.shapes:
            del self.shapes[_OUTPUT_LAYER]
            output_table = self._readers.pop(_OUTPUT_LAYER)().T
        else:
            output_table = table if keeps_tie else original()
        if not np.array_equal(table, output_table):
            raise UserError(
                f"{self} has trained the token table and the output layer apart, and {self._base} ties them. "
                f'{MERGE_IN_PEFT} In its config.json, set "tie_word_embeddings" to false.'
            )


def _scale(alpha: float, rank: int, use_rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if use_rslora else rank)
