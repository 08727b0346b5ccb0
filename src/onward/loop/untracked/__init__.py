"""Finding state that a script changes and does not track."""
