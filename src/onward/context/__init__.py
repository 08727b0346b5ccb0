"""What a session and its parts work with: the settings, the open folder, the ranks and the signals."""
