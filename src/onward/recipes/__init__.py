"""Complete training programs. They reach the runtime only through `import onward`."""
