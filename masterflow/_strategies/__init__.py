"""What uses several propagators: the cross-check, the verdict on an answer, and advice."""
