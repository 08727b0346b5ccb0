"""Batches as a function of position, from any source, with faults pinned on the sample that caused them."""
