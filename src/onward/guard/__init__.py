"""The checked step: undo it, find its cause, and decide between a retry, the quarantine and a rollback."""
