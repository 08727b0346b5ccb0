"""What the character and word models share."""
