"""The public entry points for Lightning and the Hugging Face `Trainer`. Their code is in `onward.integrations`."""
