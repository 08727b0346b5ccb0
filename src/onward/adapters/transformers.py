"""Onward under the Hugging Face `Trainer`."""

from onward.integrations.transformers import train

__all__ = ["train"]
