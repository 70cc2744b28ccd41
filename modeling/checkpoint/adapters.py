"""PEFT adapters: every tensor of one finds its place, or the load fails."""

from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..private import renamings_of, set_renamings
from .source import Location, hub_arguments

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The subfolder in which `from_pretrained` has transformers look for an adapter that we would rather
# load ourselves.
NOWHERE = "no-adapter"
ADVICE = ". If PeftModel was loading it, try the model's own load_adapter()"
Tensors = dict[str, Tensor]


class AdapterConfig(Protocol):
    """What we use of PEFT's `LoraConfig`.

    PEFT is optional, so its own types cannot be named here.
    """

    r: int
    lora_alpha: float
    use_rslora: bool
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    target_modules: set[str] | str | None
    target_parameters: list[str] | None
    exclude_modules: set[str] | str | None
    layers_to_transform: list[int] | int | None
    layers_pattern: list[str] | str | None
    inference_mode: bool


class KeyReport(Protocol):
    """What torch tells a hook after `load_state_dict`."""

    @property
    def unexpected_keys(self) -> list[str]: ...


def import_peft() -> ModuleType:
    try:
        import peft.functional
    except ImportError:
        raise ImportError("an adapter needs PEFT. Run: pip install peft") from None
    return peft


class TakesAdapters(PreTrainedModel):
    def fit_adapter(self, config: AdapterConfig, tensors: Tensors) -> Tensors:
        """The tensors to load.

        A family may first change the config, or its own modules, so that they agree.
        """
        return tensors

    def add_adapter(self, adapter_config: AdapterConfig, adapter_name: str | None = None) -> None:
        self.fit_adapter(adapter_config, {})
        super().add_adapter(adapter_config, adapter_name)

    def load_adapter(
        self,
        peft_model_id: str | Path | None = None,
        adapter_name: str | None = None,
        peft_config: AdapterConfig | None = None,
        adapter_state_dict: Tensors | None = None,
        **kwargs: Any,
    ) -> "LoadStateDictInfo":
        """As in transformers, but a tensor that has no place in the model is an error."""
        peft = import_peft()
        if peft_model_id is not None:
            inherited = getattr(
                kwargs.get("load_config"), "download_kwargs", kwargs.get("download_kwargs")
            )
            hub = hub_arguments(kwargs | (inherited or {}) | (kwargs.get("adapter_kwargs") or {}))
            if hub.get("subfolder") == NOWHERE:
                del hub["subfolder"]
            folder = str(fetch_adapter(Location(peft_model_id, hub)))
            peft_config = peft_config or peft.PeftConfig.from_pretrained(folder)
            adapter_state_dict = adapter_state_dict or peft.load_peft_weights(folder, device="cpu")
        if peft_config is None or adapter_state_dict is None:
            raise ValueError(
                "pass either peft_model_id, or both peft_config and adapter_state_dict"
            )
        tensors = self.fit_adapter(peft_config, adapter_state_dict)

        # Saving undoes the renamings of the latest load, and those must stay the base weights' own.
        renamings = renamings_of(self)
        report = super().load_adapter(None, adapter_name, peft_config, tensors, **kwargs)
        set_renamings(self, renamings)
        if report.unexpected_keys:
            self._load_through_peft(adapter_name or "default", tensors, report)
        return report

    def _load_through_peft(
        self, adapter: str, tensors: Tensors, report: "LoadStateDictInfo"
    ) -> None:
        """transformers passes over some tensors that PEFT knows, such as DoRA's magnitudes."""
        try:
            result = import_peft().set_peft_model_state_dict(self, tensors, adapter)
            refuse_strays(result.unexpected_keys)
        except ValueError:
            self.delete_adapter(adapter)
            raise
        report.unexpected_keys = set()
        report.missing_keys &= set(result.missing_keys)


def fetch_adapter(source: Location) -> Path:
    """A local folder with the adapter's config and weights."""
    source.fetch_adapter_config()
    for name in ADAPTER_WEIGHTS:
        if weights := source.fetch(name):
            return weights.parent
    raise ValueError(f"{source.name} has no {ADAPTER_WEIGHTS[0]}")


def targeted_modules(model: nn.Module, config: AdapterConfig) -> list[str]:
    if not getattr(config, "target_modules", None):
        return []
    if config.target_modules == "all-linear":
        return [name for name, _ in model.named_modules() if name.endswith("_proj")]
    is_target = import_peft().tuners.tuners_utils.check_target_module_exists
    return [name for name, _ in model.named_modules() if is_target(config, name)]


def refuse_strays(names: Iterable[str], advice: str = "") -> None:
    if strays := sorted(names):
        raise ValueError(
            f"the model has no place for {len(strays)} of the adapter's tensors: "
            f"{strays[0]}{advice}"
        )


def check_loaded_adapter(model: nn.Module, report: KeyReport) -> None:
    """Runs after `load_state_dict`, which is how `PeftModel` loads.

    PEFT itself would carry on without them.
    """
    strays = [name for name in report.unexpected_keys if ".lora_" in name]
    if strays and hasattr(model, "peft_config"):
        refuse_strays(strays, ADVICE)
