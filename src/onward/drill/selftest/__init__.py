"""`onward selftest`: whether the promises hold on this machine, and what they cost there."""
