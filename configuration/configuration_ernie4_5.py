"""The dense ERNIE 4.5's config."""

import transformers

from .configuration_common import CheckedConfig


class FlashErnie4_5Config(CheckedConfig, transformers.Ernie4_5Config):
    pass
