"""What `from_pretrained` does before and after transformers reads the weights."""

import copy
import os
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightRenaming

from ...configuration.configuration_common import CheckedConfig, read_json
from ..layers.packed import PackedLinear, RepackedLinear
from ..private import adapter_found_by_auto_class, leave_out_of_saves, set_renamings
from .adapters import NOWHERE, fetch_adapter, import_peft
from .contents import Contents, check_tensors, is_in_a_used_layer
from .files import HUB_ARGUMENTS, Stored
from .layout import BACKBONE, PREFIX
from .packing import as_scheme, check_readable
from .source import Location, hub_arguments

NOT_FOR_THE_CONFIG = (
    *HUB_ARGUMENTS,
    "dtype",
    "torch_dtype",
    "quantization_config",
    "trust_remote_code",
    "gguf_file",
)
# compressed-tensors leaves `weight_shape` beside a weight that it has expanded, where it means
# nothing.
SCALE = re.compile(r"_proj\.(weight[._](?!shape)|scale|qzeros|g_idx)")
LEFT_BY_A_QUANTISER = re.compile(r"\.(weight|input|output)_(shape|scale|zero_point|global_scale)$")


class Load:
    """One call of `from_pretrained`. It adjusts `arguments`, which transformers then gets.

    A family with rules of its own extends `plan` and `finish`.
    """

    # Tensor parallelism must give every rank an equal share of these.
    split_sizes: tuple[str, ...] = ("num_key_value_heads", "intermediate_size")

    def __init__(
        self,
        model_class: type[PreTrainedModel],
        name: str | Path | None,
        config: PreTrainedConfig | str | Path | None,
        **kwargs: Any,
    ) -> None:
        self.arguments = kwargs
        self.token_ids = {key: value for key, value in kwargs.items() if key.endswith("_token_id")}
        self.adapter: Path | None = None
        self.source = None if name is None else self._find_source(name, config)
        self.config = self._read_config(model_class, config)
        self._check_split()
        if self.source:
            self._point_transformers_at(self.source)
        self.tensors = self._stored_tensors()
        self.stored_scheme = as_scheme(getattr(self.config, "quantization_config", None))
        self.asked_scheme = as_scheme(self.arguments.get("quantization_config"))
        self.contents = self.plan()

    def plan(self) -> Contents:
        """Checks the checkpoint, and decides what form the modules take."""
        if self.arguments.pop("experts_on_demand", None):
            raise ValueError(
                "experts_on_demand needs a mixture of experts, and this model is dense"
            )
        if self.arguments.get("device_map") == "experts_on_cpu":
            raise ValueError(
                'device_map="experts_on_cpu" needs a mixture of experts, and this model is dense'
            )
        return self.check()

    def check(self) -> Contents:
        check_shapes = not self.arguments.get("ignore_mismatched_sizes")
        contents = (
            check_tensors(self.config, self.tensors, check_shapes) if self.tensors else Contents()
        )
        if contents.packed and self.asked_scheme:
            raise ValueError(
                "the checkpoint is already quantised and runs as it is; "
                "leave out quantization_config"
            )
        if contents.packed:
            # transformers' own quantiser would expand the weights, so it must not hear of a scheme
            # that we run.
            del self.config.quantization_config
        elif self.stored_scheme:
            check_readable(self.stored_scheme, self.asked_scheme)
        return contents

    def finish(self, model: PreTrainedModel, missing: set[str], unused: set[str]) -> None:
        for name in sorted(missing):
            if PREFIX.sub("", name).startswith(BACKBONE) and "lora_" not in name:
                raise ValueError(f"the checkpoint lacks the tensor {name}")
        for name in sorted(unused):
            if SCALE.search(name) and is_in_a_used_layer(PREFIX.sub("", name), self.config):
                raise ValueError(
                    f"transformers' quantiser did not read {name}, so the weights would be wrong"
                )
        if self.contents.packed:
            model.config.quantization_config = self.stored_scheme
        elif self.stored_scheme and not getattr(model.config, "quantization_config", None):
            save_as_expanded(model)
        for name, module in model.named_modules():
            if isinstance(module, PackedLinear):
                module.requires_grad_(False)
            if isinstance(module, RepackedLinear):
                try:
                    module.repack()
                except ValueError as error:
                    raise ValueError(f"{name}.{error}") from None
        if model.can_generate():
            model.generation_config.update(**self.token_ids)

    # Where the files are

    def _find_source(
        self, name: str | Path, config: PreTrainedConfig | str | Path | None
    ) -> Location:
        """The source of the base weights, pinned. Sets `adapter` if there is one."""
        source = Location(name, hub_arguments(self.arguments))
        source.pin(self._commit_of_auto_class(source, config))
        options = self.arguments.pop("adapter_kwargs", None) or {}
        # An Auto class has then put the base model's name in its place.
        found = adapter_found_by_auto_class(options)
        holder = source.another(found) if found else Location(name, source.hub)
        holder.hub = holder.hub | hub_arguments(options)

        if adapter_config := holder.fetch_adapter_config():
            import_peft()
            self.adapter = fetch_adapter(holder)
            if not found and not (
                adapter_config.with_name("config.json").exists() and Path(name).is_dir()
            ):
                settings = read_json(adapter_config)
                revision = (
                    source.hub.get("revision")
                    if "revision" in options
                    else settings.get("revision")
                )
                source = source.another(settings["base_model_name_or_path"], revision)
        source.checkpoint()
        return source

    def _commit_of_auto_class(
        self, source: Location, config: PreTrainedConfig | str | Path | None
    ) -> str | None:
        """Newer versions of transformers put it in `revision`, where it needs no help; older ones
        in the config."""
        self.arguments.pop("_commit_hash", None)
        commit = getattr(config, "_commit_hash", None)
        is_auto = "adapter_kwargs" in self.arguments  # the Auto classes always pass it
        if not commit or not is_auto or getattr(config, "name_or_path", "") != source.name:
            return None
        revision = source.hub.get("revision") or "main"
        if revision != "main" and source.checkpoint().pinned.get("revision") != commit:
            raise ValueError(
                f"the config is from commit {commit}, which is not revision {revision!r}"
            )
        return commit

    def _point_transformers_at(self, source: Location) -> None:
        self.arguments |= source.hub
        if "_commit_hash" in vars(self.config):
            self.config._commit_hash = None  # it would outrank `revision` in the cache
        if self.adapter:
            # We load it once the base model is checked and placed.
            self.arguments["adapter_kwargs"] = {"subfolder": NOWHERE}
        if self.arguments.get("generation_config") is None:
            self.arguments["generation_config"] = source.misread_generation_config()

    # What they hold

    def _read_config(
        self, model_class: type[PreTrainedModel], config: PreTrainedConfig | str | Path | None
    ) -> CheckedConfig:
        if not isinstance(config, PreTrainedConfig):
            source = Location(config, hub_arguments(self.arguments)) if config else self.source
            if source is None:
                raise ValueError("without a folder or a repo, from_pretrained needs a config")
            passed = {
                key: self.arguments.pop(key) for key in NOT_FOR_THE_CONFIG if key in self.arguments
            }
            config, unused = model_class.config_class.from_pretrained(
                source.name, return_unused_kwargs=True, **source.hub, **self.arguments
            )
            self.arguments = unused | passed
        own = model_class.own_config(copy.deepcopy(config))
        own.check()
        return own

    def _stored_tensors(self) -> dict[str, Stored]:
        """Empty where only transformers can tell, as with pickles."""
        arguments = self.arguments
        if (
            self.source is None
            or arguments.get("gguf_file")
            or arguments.get("use_safetensors") is False
        ):
            return {}
        file = getattr(self.config, "transformers_weights", None)
        tensors = self.source.tensors(arguments.get("variant"), file) or {}
        for old, new in (arguments.get("key_mapping") or {}).items():
            rule = WeightRenaming(old, new)
            tensors = {rule.rename_source_key(name)[0]: tensor for name, tensor in tensors.items()}
        return tensors

    def _check_split(self) -> None:
        distributed = self.arguments.get("distributed_config")
        if (getattr(distributed, "pp_size", None) or 1) > 1:
            raise ValueError("pipeline parallelism is not implemented; use device_map or tp_size")
        automatic = int(os.environ.get("WORLD_SIZE", 1)) if self.arguments.get("tp_plan") else 1
        ranks = getattr(distributed, "tp_size", None) or self.arguments.get("tp_size") or automatic
        if ranks > 1 and getattr(self.config, "quantization_config", None):
            raise ValueError(
                "a quantised checkpoint cannot be split by tensor parallelism; use device_map"
            )
        for key in self.split_sizes:
            if (size := getattr(self.config, key)) % ranks:
                raise ValueError(
                    f"cannot split over {ranks} ranks: {key} is {size}, not a multiple of {ranks}"
                )


def save_as_expanded(model: PreTrainedModel) -> None:
    """A quantiser that has expanded the weights may leave its scales behind, or quantise again when
    saving."""
    set_renamings(model, None)
    leave_out_of_saves(model, set(filter(LEFT_BY_A_QUANTISER.search, model.state_dict())))
