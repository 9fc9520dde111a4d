"""Questions that are answered with scores, a file each."""
