"""Fits transformers' continuous batching, which runs `generate_batch()`, to our pass."""

import copy
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from transformers import (
    ContinuousBatchingConfig,
    ContinuousBatchingManager,
    GenerationConfig,
    GenerationMixin,
)

from ..checkpoint.memory import surely_fits
from ..hf.tasks import CausalLM
from ..ops.plain import Ops

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.utils import WorkloadHints

# The scheduler starts no request while few pages are free.
PAGES_TO_SPARE = 0.25


class ContinuousGeneration(CausalLM, GenerationMixin):
    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> ContinuousBatchingManager:
        config = self._batching_config(generation_config, continuous_batching_config)
        return super().init_continuous_batching(generation_config, config, *args, **kwargs)

    def continuous_batching_context_manager(
        self, *args: Any, **kwargs: Any
    ) -> AbstractContextManager[ContinuousBatchingManager]:
        """Stock fills most of the memory with pages, which takes a CPU many seconds."""
        job = kwargs.get("workload_hints")
        if job and not args and not kwargs.get("persistent_manager") and self.device.type == "cpu":
            config = kwargs["continuous_batching_config"] = self._batching_config(
                kwargs.get("generation_config"), kwargs.get("continuous_batching_config")
            )
            sizes = config.max_memory_percent, getattr(config, "num_sectors", None)
            if config.num_blocks is None and not any(sizes):
                config.num_blocks = self._pages_for(job, config)
        return super().continuous_batching_context_manager(*args, **kwargs)

    def _batching_config(
        self, generation: GenerationConfig | None, given: ContinuousBatchingConfig | None
    ) -> ContinuousBatchingConfig:
        stored = getattr(generation or self.generation_config, "continuous_batching_config", None)
        usual = stored if isinstance(stored, ContinuousBatchingConfig) else None
        config = copy.copy(given or usual or ContinuousBatchingConfig())
        # Our pass reads each batch's sizes on the host, so it cannot be captured or padded.
        config.use_cuda_graph = config.use_async_batching = config.auto_switch_to_flash = False
        config.max_blocks_per_request = config.default_compile_level = 0
        config.varlen_compile_config = config.decode_compile_config = None
        if self.device.type == "cpu":  # more is no faster, and stock keeps a mask row for each
            config.max_batch_tokens = config.max_batch_tokens or Ops.prefill_chunk
        return config

    def _pages_for(self, job: "WorkloadHints", config: ContinuousBatchingConfig) -> int | None:
        """Enough for all requests at once. None leaves the choice to transformers."""
        windows, page = self.model.windows(), getattr(config, "page_size", config.block_size)
        if any(windows) or not job.max_generated_length:
            return None
        each = (job.max_prompt_length + job.max_generated_length) // page + 1
        pages = int(job.num_requests * each * (1 + PAGES_TO_SPARE)) + 2
        numbers_per_token = self.config.cached_numbers_per_token + config.max_batch_tokens
        fits = surely_fits(pages * page * numbers_per_token * self.dtype.itemsize)
        return pages if fits else None
