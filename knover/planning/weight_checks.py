"""Whether the options for frozen weights and added tokens fit the job and its checkpoint."""

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.exported import ExportedModel
from knover.common.errors import Findings, some_of
from knover.config.degrees import Degrees
from knover.config.lora_targets import modules_to_save
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.config.weight_options import QUANTIZATION_OPTIONS
from knover.data.tokenizers.base import Tokenizer
from knover.planning.starting_point import StartingPoint
from knover.runtime.quantization import BLOCK_SIZE


def check_frozen_weights(
    options: Options, start: StartingPoint, config: ModelConfig | None, degrees: Degrees, findings: Findings
) -> None:
    weights = options.weights
    if weights.load_in_4bit and weights.load_in_8bit:
        findings.problems.append("load_in_4bit and load_in_8bit are both set. Unset one of them.")
        return
    if not options.why_unused("lora_modules_to_save"):
        with findings.collecting():
            modules_to_save(options.lora.lora_modules_to_save)
    if options.why_unused("load_in_4bit"):
        return
    if start.checkpoint:
        _check_against_training(options, start.checkpoint, start.resumes, findings)
    if not weights.asks_for_narrow_weights:
        return

    option = QUANTIZATION_OPTIONS.get(weights.quantization or "", "weight_dtype")
    is_trained_whole = not options.why_unused("lora_rank") and not options.lora.lora_rank
    only_writes_weights = options.why_unused("weight_dtype") is not None
    if is_trained_whole and weights.quantization:
        findings.problems.append(
            f"{option} needs LoRA: quantised weights cannot be trained. Set lora_rank, such as 16."
        )
    elif is_trained_whole:
        findings.notes.append("weight_dtype does not apply: weights that are trained are always float32.")
    elif only_writes_weights and weights.quantization and not isinstance(start.checkpoint, AdapterCheckpoint):
        findings.problems.append(f"{option} applies to the base of LoRA adapters, and there are none here. Unset it.")
    if weights.quantization and config and degrees.mp > 1:
        _check_blocks_stay_whole(option, config, degrees.mp, findings)
    if only_writes_weights:
        return
    if isinstance(start.checkpoint, ExportedModel):
        findings.problems.append(f"{option}: {start.checkpoint} is an ONNX export, whose weights are fixed. Unset it.")
    elif not options.why_unused("backend") and (options.backend.backend == "onnx" or options["quantization"] != "none"):
        findings.problems.append(
            f"{option} needs Paddle, but backend=onnx and quantization run on ONNX Runtime. Unset one of them."
        )


def check_added_tokens(options: Options, start: StartingPoint, tokenizer: Tokenizer, findings: Findings) -> None:
    if tokenizer.first_added_id is None:
        return
    tokens = some_of(tokenizer.pieces_of(range(tokenizer.first_added_id, tokenizer.size)))
    problem = f"{start.checkpoint} was trained without {tokens}, which added_tokens or another token option would add."
    if isinstance(start.checkpoint, AdapterCheckpoint) and options.lora.lora_rank:
        findings.problems.append(f"{problem} Give it to merge_lora, and set init_params to the merged model.")
    elif start.resumes:
        findings.problems.append(f"{problem} Unset that to resume it, or start a new run from it with init_params.")


def _check_blocks_stay_whole(option: str, config: ModelConfig, mp_degree: int, findings: Findings) -> None:
    """A block of weights that share a scale lies along a matrix's inputs. A cut within one would round differently."""
    divided = [config.num_attention_heads * config.value_size, config.inner_hidden_size]
    if config.num_experts:
        divided += [config.expert_hidden_size, config.num_shared_experts * config.shared_expert_hidden_size]
    widths = [config.hidden_size, *(width // mp_degree for width in divided)]
    if config.multi_latent_attention:
        widths += [config.kv_lora_rank, config.q_lora_rank]
    if uneven := [width for width in widths if width % BLOCK_SIZE]:
        findings.problems.append(
            f"{option}: with mp_degree={mp_degree} a rank would have a matrix of {uneven[0]} inputs, which is no "
            f"multiple of the {BLOCK_SIZE} weights that are quantised together. Lower mp_degree, or unset {option}."
        )


def _check_against_training(options: Options, checkpoint: Checkpoint, resumes: bool, findings: Findings) -> None:
    """Adapters run on the base's original weights unless the job asks otherwise, whatever they were trained on."""
    trained_on, asked_for = checkpoint.base_quantization, options.weights.quantization
    if trained_on == asked_for:
        return
    if resumes and trained_on:
        findings.problems.append(
            f"{checkpoint} was trained with {QUANTIZATION_OPTIONS[trained_on]}=true. Set that again to resume it, "
            "or start a new run from it with init_params."
        )
    elif resumes and asked_for:
        findings.problems.append(
            f"{checkpoint} was trained without {QUANTIZATION_OPTIONS[asked_for]}. Unset that to resume it, "
            "or start a new run from it with init_params."
        )
    elif trained_on and not asked_for:
        findings.notes.append(
            f"{checkpoint} was trained on a quantised base, and gets the original weights here. "
            f"For exactly the model that training validated, set {QUANTIZATION_OPTIONS[trained_on]}=true."
        )
